name: gsm8k
path: openai/gsm8k
