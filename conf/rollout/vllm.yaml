# A vLLM engine in each training process, in sleep mode during the updates.
name: vllm
