name: countdown
path: null # generated
