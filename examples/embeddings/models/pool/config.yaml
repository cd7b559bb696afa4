backend: python
max_batch_size: 32
input:
  - {name: HIDDEN, data_type: FP32, dims: [-1, 384]}
  - {name: MASK, data_type: INT64, dims: [-1]}
output:
  - {name: EMBEDDING, data_type: FP32, dims: [384]}
dynamic_batching: {}
batchline:
  pad: {HIDDEN: 0, MASK: 0}
