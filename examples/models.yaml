# plancha serve --config examples/models.yaml

# Flags at the top are the process's, or every model's.
memory-budget: 4G

models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served-model-name: chat
    quantization: q8
    max-model-len: 4096
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embedder
  - cross-encoder/ms-marco-MiniLM-L6-v2
