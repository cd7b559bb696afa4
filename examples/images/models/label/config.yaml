backend: python
max_batch_size: 16
input:
  - {name: LOGITS, data_type: FP32, dims: [1000]}
output:
  - {name: LABELS, data_type: BYTES, dims: [5]}
  - {name: PROBABILITIES, data_type: FP32, dims: [5]}
dynamic_batching: {}
