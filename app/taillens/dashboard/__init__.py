"""The Streamlit pages. They choose, call the Python API and draw; they hold no analysis."""
