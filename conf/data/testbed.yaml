# Chains of operations modulo 17, for model=testbed.
name: testbed
path: null # generated
