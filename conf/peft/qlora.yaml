# LoRA on base weights that are quantized to 4 bits.
defaults:
  - lora
  - _self_

name: qlora
