# A model of 0.4M parameters for data=testbed. It is trained on first use, and then cached.
name: grpo_ext:testbed
