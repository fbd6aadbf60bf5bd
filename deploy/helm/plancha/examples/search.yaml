models:
  - {model: HuggingFaceTB/SmolLM2-360M-Instruct, served-model-name: chat, quantization: q8}
  - sentence-transformers/all-MiniLM-L6-v2
  - cross-encoder/ms-marco-MiniLM-L6-v2
