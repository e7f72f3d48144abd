# A vLLM server on separate GPUs, at trainer.vllm_server_base_url.
name: vllm_server
