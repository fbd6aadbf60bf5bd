"""Answer questions from a folder of text files, with three models on one port.

    plancha serve HuggingFaceTB/SmolLM2-360M-Instruct \\
        sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
    python examples/document_search.py docs "How do I upgrade?"

No request names a model, so each goes to the one that was trained for it.
"""

import argparse
import textwrap
from pathlib import Path

import numpy as np
import urllib3

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("questions", nargs="+")
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--max-tokens", type=int, default=200)
arguments = parser.parse_args()


def post(path, **body):
    reply = urllib3.request("POST", arguments.url + path, json=body, timeout=600)
    if reply.status != 200:
        raise SystemExit(reply.data.decode())
    return reply.json()


files = sorted(path for kind in ("*.md", "*.txt") for path in arguments.folder.rglob(kind))
passages = [
    (path, text) for path in files for text in textwrap.wrap(path.read_text("utf-8-sig"), 600)
]
if not passages:
    raise SystemExit(f"{arguments.folder} has no text in .md or .txt files")
batches = ([text for _, text in passages[at : at + 256]] for at in range(0, len(passages), 256))
index = np.vstack([post("/embed", inputs=batch, truncate=True) for batch in batches])

for question in arguments.questions:
    # Embeddings find likely passages quickly, and the reranker then reads each with the question.
    [vector] = post("/embed", inputs=question)
    likely = [passages[at] for at in np.argsort(index @ -np.array(vector))[:20]]
    ranks = post("/rerank", query=question, texts=[text for _, text in likely], truncate=True)
    best = [likely[each["index"]] for each in ranks[:3]]
    context = "\n\n".join(text for _, text in best)
    messages = [{"role": "user", "content": f"{context}\n\nUsing only the text above: {question}"}]
    reply = post(
        "/v1/chat/completions", messages=messages, temperature=0, max_tokens=arguments.max_tokens
    )
    print(f"{question}\n{reply['choices'][0]['message']['content']}\nSource: {best[0][0]}\n")
