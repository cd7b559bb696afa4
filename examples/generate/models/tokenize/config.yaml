backend: python
max_batch_size: 0
input:
  - {name: PROMPT, data_type: BYTES, dims: [1]}
output:
  - {name: IDS, data_type: UINT32, dims: [-1]}
