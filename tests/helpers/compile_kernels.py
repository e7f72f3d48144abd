"""Compile every Triton kernel for sm_80 and sm_90, with no GPU. It prints each kernel's name and shared memory."""

import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from grpo_ext.kernels.cuda import logits, paged_attention, state_cache

TYPES = {
    **dict.fromkeys(("query", "key", "value", "output", "logits", "x", "beta"), "*bf16"),
    **dict.fromkeys(
        ("cache_addresses", "block_tables", "prefix_lengths", "positions", "tokens", "table_address", "slots"), "*i64"
    ),
    **dict.fromkeys(
        ("output_lse", "partials", "partial_lse", "block_lse", "uniforms", "lse", "logp_gradient", "weight", "gate"),
        "*fp32",
    ),
    **dict.fromkeys(("scale", "temperature"), "fp32"),
}
CONSTANTS = {"GROUP": 6, "PADDED_GROUP": 16, "DIM": 128, "PADDED_DIM": 128, "PAGE": 64, "TILE": 64, "MAX_SPLITS": 16}
CONSTANTS |= {"BLOCK": 2048, "PADDED_BLOCK_COUNT": 128, "WIDTH": 4, "CHANNEL_BLOCK": 512}
CONSTANTS |= {"KEY_DIM": 128, "PADDED_KEY_DIM": 128, "VALUE_DIM": 128, "VALUE_BLOCK": 32}


def compile_kernel(kernel, capability):
    constants = {name: CONSTANTS[name] for name in kernel.arg_names if name.isupper()}
    signature = {name: "constexpr" if name in constants else TYPES.get(name, "i32") for name in kernel.arg_names}
    is_aligned = [type_name in ("*bf16", "*fp32", "*i64", "i32") for type_name in signature.values()]
    aligned = {(index,): [["tt.divisibility", 16]] for index, flag in enumerate(is_aligned) if flag}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), paged_attention.LAUNCH_OPTIONS)


if __name__ == "__main__":
    kernels = {
        name: value
        for name, value in (vars(logits) | vars(paged_attention) | vars(state_cache)).items()
        if name.endswith("_kernel")
    }
    compiled = {f"{name} sm_{sm}": compile_kernel(kernel, sm) for name, kernel in kernels.items() for sm in (80, 90)}
    print(json.dumps({name: binary.metadata.shared for name, binary in compiled.items() if binary.asm["cubin"]}))
