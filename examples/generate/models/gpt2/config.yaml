# DistilGPT2. download.py puts its weights, sizes and tokenizer in 1/.
backend: python
max_batch_size: 0
input:
  - {name: IDS, data_type: UINT32, dims: [-1]}
  - {name: MAX_TOKENS, data_type: INT32, dims: [1], optional: true}
output:
  - {name: TEXT, data_type: BYTES, dims: [1]}
