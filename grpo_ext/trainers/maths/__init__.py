"""The algorithms' equations as pure tensor functions.

Shapes: `P` prompts, `G` completions per prompt, `B = P*G` rows with a prompt's rows consecutive, `T` tokens.
A NaN reward means that no reward function could score the row.
"""
