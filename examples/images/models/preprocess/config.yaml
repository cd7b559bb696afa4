backend: python
max_batch_size: 16
input:
  - {name: IMAGE, data_type: BYTES, dims: [1]}
output:
  - {name: PIXELS, data_type: FP32, dims: [3, 224, 224]}
dynamic_batching: {}
