"""Measures tool search: recall@5 on MetaTool, and times on catalogs made of LiveMCPBench's tools."""

import argparse
import json
import os
import platform
import statistics
import sys
import time
from itertools import cycle, islice
from pathlib import Path

from hermes_tasks.catalog.search.index import Index, SearchDocument, search
from hermes_tasks.catalog.search.semantic import DEFAULT_MODEL, Embedder

RECALL_TARGETS = {"BM25": 0.70, "semantic": 0.82}
TARGET_MS = 10
SIZES = (500, 5_000)
SOURCES = 25


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def document(tool, suffix=""):
    server, name = tool["server"], tool["name"] + suffix
    properties = tool["inputSchema"].get("properties", {})
    parameters = [f"{key} {it.get('description', '')}" for key, it in properties.items()]
    return SearchDocument(
        f"mcp__{server}__{name}", name, server, tool["description"] or "", (), (), parameters
    )


def best(query, indexes, embedder):
    return [name for _, name in search(query, indexes, lambda *_: True, 5, embedder)]


def recall(tools, queries, embedder):
    documents = [document(it) for it in tools]
    short_names = {it.name: it.short_name for it in documents}
    index = Index(documents)
    if embedder:
        index.embed(embedder)
    found = [{short_names[name] for name in best(it["query"], [index], embedder)} for it in queries]
    return statistics.mean(
        len(names & set(it["tools"])) / len(it["tools"]) for names, it in zip(found, queries, strict=True)
    )


def times(tools, size, queries, embedder):
    """Return the seconds that it takes to build the index, and the milliseconds for each query."""
    # The suffix keeps a repeated tool out of the embedder's cache.
    documents = [document(it, f"_{size + number}") for number, it in enumerate(islice(cycle(tools), size))]
    began = time.perf_counter()
    indexes = [Index(documents[start::SOURCES]) for start in range(SOURCES)]
    for index in indexes if embedder else ():
        index.embed(embedder)
    build, samples = time.perf_counter() - began, []
    for it in queries:
        began = time.perf_counter()
        best(it["query"], indexes, embedder)
        samples.append((time.perf_counter() - began) * 1000)
    return build, samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Has metatool-{tools,queries} and livemcpbench-tools.jsonl.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    labelled, queries, real = (
        read(options.data / f"{name}.jsonl")
        for name in ("metatool-tools", "metatool-queries", "livemcpbench-tools")
    )
    rankers = {"BM25": None, "semantic": Embedder(options.model)}
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores\n")
    missed = False
    for name, embedder in rankers.items():
        measured = recall(labelled, queries, embedder)
        missed |= measured < RECALL_TARGETS[name]
        print(f"{name:10}recall@5 {measured:.3f}. The target is at least {RECALL_TARGETS[name]:.2f}.")
    print(f"\n{'':10}{'tools':>6}{'build s':>9}{'p50 ms':>9}{'p99 ms':>9}")
    for name, embedder in rankers.items():
        for size in SIZES:
            build, samples = times(real, size, queries, embedder)
            p50, p99 = statistics.median(samples), statistics.quantiles(samples, n=100)[-1]
            missed |= not embedder and p99 >= TARGET_MS
            print(f"{name:10}{size:6}{build:9.2f}{p50:9.2f}{p99:9.2f}")
    print(f"\nThe target for BM25 is under {TARGET_MS} ms a query.")
    sys.exit(missed)


if __name__ == "__main__":
    main()
