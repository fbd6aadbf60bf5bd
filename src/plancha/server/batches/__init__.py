"""Work from OpenAI's batch files, for `plancha run-batch` and for /v1/batches."""
