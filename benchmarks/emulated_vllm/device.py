from vllm.platforms.interface import Platform, PlatformEnum


class EmulatedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.EmulatedWorker"
        vllm_config.compilation_config.mode = 0

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        pass
