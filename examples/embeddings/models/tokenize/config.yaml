backend: python
max_batch_size: 32
input:
  - {name: TEXT, data_type: BYTES, dims: [1]}
output:
  - {name: input_ids, data_type: INT64, dims: [-1]}
  - {name: attention_mask, data_type: INT64, dims: [-1]}
  - {name: token_type_ids, data_type: INT64, dims: [-1]}
dynamic_batching: {}
