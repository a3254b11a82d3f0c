"""vLLM's CPU platform, choosing an attention backend as its CUDA platform does. Left alone, it ignores the choice."""

from vllm.platforms.cpu import CpuPlatform


class AnyBackendPlatform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The original would also turn off chunked prefill and prefix caching for MLA."""
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
