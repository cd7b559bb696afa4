backend: python
max_batch_size: 16
input:  [{name: IMAGE, data_type: UINT8, dims: [512, 512, 3]}]
output: [{name: GREY, data_type: FP32, dims: [1, 256, 256]}]
dynamic_batching: {}
instance_group: [{kind: AUTO}]  # One instance on each GPU, or else one on the CPU.
