# The fields are those of Triton's config.pbtxt. Dims leave out the batch, and -1 is any size.
backend: python
max_batch_size: 32
input:
  - {name: SCORES, data_type: FP32, dims: [-1]}
output:
  - {name: PROBABILITIES, data_type: FP32, dims: [-1]}
dynamic_batching: {}
