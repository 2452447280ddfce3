"""The logs of vLLM, SGLang and llama.cpp. Only numbers and settings are taken, and never a prompt."""
