name: arithmetic
path: null # generated
