name: Qwen/Qwen3.5-2B
