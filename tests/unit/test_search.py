import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from hermes_tasks.catalog.search import bm25
from hermes_tasks.catalog.search.index import Index, SearchDocument, search
from hermes_tasks.catalog.search.semantic import DEFAULT_MODEL, Embedder
from support.machine import ROOT, missing


def document(namespace, name, description, tags=(), examples=(), parameters=()):
    return SearchDocument(
        f"mcp__{namespace}__{name}", name, namespace, description, tags, examples, parameters
    )


CATALOG = [
    document("git", "git_status", "Shows the working tree."),
    document("git", "git_status_all", "The git status, the git status of submodules, and more git status."),
    document("git", "git_commit", "Records changes.", parameters=["message What changed, and why."]),
    document("hub", "listPullRequests", "Lists what is open on GitHub.", tags=["review"]),
    document("files", "read_file", "Reads a file's text.", examples=["Show me the changelog"]),
    document("files", "search", "Finds files by pattern."),
    document("browser", "take_screenshot", "Captures the page."),
    document("browser", "parseHTMLTable", "Gives rows."),
    document("mind", "sequentialthinking", "Works through a problem."),
    document("sky", "forecast", "The weather for the coming days."),
    document("money", "convert", "Exchange rates between currencies."),
    document("paris", "reserver", "Réserve une table au café."),
    document("rail", "tickets", "查询12306火车票的余票信息"),
    document("cook", "recipes", "根据人数推荐菜谱，如鱼和汤"),
    document("tokyo", "news", "最新のニュースを取得します"),
    document("moscow", "maps", "Поиск адреса"),
    document("odd", "it", ""),
]
INDEX = Index(CATALOG)


def find(query, indexes=(INDEX,), limit=5, embedder=None, is_allowed=lambda *_: True):
    return [name.split("__")[-1] for _, name in search(query, indexes, is_allowed, limit, embedder)]


FIRST = {
    "git_status": "git_status",
    " mcp__git__git_status ": "git_status",
    "gitStatus": "git_status",
    "git.git_status": "git_status",
    "readfile": "read_file",
    "it": "it",
    "recording a change": "git_commit",
    "pull request": "listPullRequests",
    "github": "listPullRequests",
    "html": "parseHTMLTable",
    "review": "listPullRequests",
    "changelog": "read_file",
    "message": "git_commit",
    "money": "convert",
    "screensh": "take_screenshot",
    "thinking": "sequentialthinking",
    "CAFE": "reserver",
    "cafe\u0301": "reserver",
    "ｗｅａｔｈｅｒ": "forecast",
    "weather \ud800\0": "forecast",
    "我想买火车票": "tickets",
    "12306": "tickets",
    "菜谱": "recipes",
    "鱼": "recipes",
    "ニュース": "news",
    "поиск": "maps",
}
NOTHING = ["", "  ", "?!", "what is the", "xyzzy", "qwrtzp vbnmk", "zzzz_qqqq", "量子纠缠", "123", "😀"]


@pytest.mark.parametrize(("query", "name"), FIRST.items(), ids=ascii)
def test_the_tool_that_is_meant_comes_first(query, name):
    assert find(query)[0] == name


@pytest.mark.parametrize("query", NOTHING)
def test_no_match_gives_an_empty_list(query):
    assert find(query) == []


def test_a_full_name_beats_a_short_one_which_beats_another_spelling():
    documents = [
        document("a", "readFile", "read file read file"),
        document("b", "read_file", "read file"),
        SearchDocument("read_file", "read_file", "", "Something else entirely.", (), (), ()),
    ]
    found = search("read_file", [Index(documents)], lambda *_: True, 5)
    assert found == [(0, it.name) for it in reversed(documents)]


@pytest.mark.parametrize("query", ["git changes", "show the files of a page", "search", "rea tab"])
def test_several_indexes_rank_as_one(query):
    parts = [Index([]), *(Index(CATALOG[start::4]) for start in range(4))]
    assert find(query, parts, limit=20) == find(query, limit=20) != []


def test_ties_go_by_name_and_then_by_position():
    index = Index([document("x", name, "Same words.") for name in ("bb", "cc")][::-1])
    found = search("words", [index, index], lambda *_: True, 3)
    assert found == [(0, "mcp__x__bb"), (1, "mcp__x__bb"), (0, "mcp__x__cc")]


def test_a_tool_that_is_not_allowed_is_skipped_even_for_its_exact_name():
    def is_allowed(position, name):
        return position == 1 and name != "mcp__git__git_status"

    found = search("git_status", [INDEX, INDEX], is_allowed, 2)
    assert found == [(1, "mcp__git__git_status_all"), (1, "mcp__git__git_commit")]


def test_a_limit_of_zero_or_no_index_gives_no_results():
    assert find("git", limit=0) == find("git", limit=-1) == find("git", indexes=[]) == []


def test_only_the_start_of_a_long_text_counts():
    index = Index([document("a", "long", f"opening {'filler ' * 100_000} closing")])
    assert find("opening " + "x" * 1_000_000, [index]) == ["long"]
    assert find("closing", [index]) == find("x " * 100_000 + "opening", [index]) == []


def test_a_query_that_would_read_too_much_keeps_its_rarest_terms(monkeypatch):
    monkeypatch.setattr(bm25, "MAX_POSTINGS", 1)
    assert find("git weather") == ["forecast"]


def test_ranking_by_words_needs_no_extra():
    check = "import sys, hermes_tasks.catalog.search.index; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", check], cwd=ROOT, text=True).split()
    assert {"numpy", "onnxruntime", "tokenizers", "huggingface_hub"}.isdisjoint(loaded)


@pytest.fixture(scope="module")
def model_folder():
    try:
        hf_hub_download(DEFAULT_MODEL, "onnx/model.onnx")
        return Path(hf_hub_download(DEFAULT_MODEL, "tokenizer.json")).parent
    except Exception as error:  # its class depends on the hub's HTTP client
        missing(f"The model {DEFAULT_MODEL} ({error})")


@pytest.fixture(scope="module")
def embedder(model_folder):
    return Embedder(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def embedded(embedder):
    indexes = [Index(CATALOG[:8]), Index([]), Index(CATALOG[8:])]
    for index in indexes:
        index.embed(embedder)
    return indexes


@pytest.mark.parametrize(("query", "name"), [("will it rain", "forecast"), ("dollars to euros", "convert")])
def test_embeddings_find_a_tool_that_shares_no_word(embedder, embedded, query, name):
    assert name not in find(query, embedded)
    assert find(query, embedded, embedder=embedder)[0] == name


def test_embeddings_lose_nothing_that_words_find_even_from_many_threads(embedder, embedded):
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda query: find(query, embedded, embedder=embedder), FIRST)
        assert [query for query, names in zip(FIRST, found, strict=True) if FIRST[query] not in names] == []


@pytest.mark.parametrize("query", NOTHING)
def test_nonsense_finds_nothing_with_embeddings_either(embedder, embedded, query):
    assert find(query, embedded, embedder=embedder) == []


def test_a_keyword_match_outweighs_semantic_similarity(embedder):
    upload = document("a", "upload", "Sends a picture to a site.", parameters=["caption"])
    index = Index([upload, document("a", "draw", "Draws a labelled picture or chart with a title.")])
    index.embed(embedder)
    assert find("caption", [index], embedder=embedder) == ["upload", "draw"]


def test_vectors_belong_to_one_embedder_which_can_come_from_a_folder(embedder, embedded, model_folder):
    other, index = Embedder(str(model_folder)), embedded[-1]
    assert (index.is_embedded(embedder), index.is_embedded(other)) == (True, False)
    assert find("rain weather", embedded, embedder=other) == ["forecast"]


def test_only_changed_tools_are_embedded_again(embedder, embedded):
    before = embedder._cached_vector.cache_info().misses
    Index([*CATALOG, document("new", "tool", "Not seen before.")]).embed(embedder)
    assert embedder._cached_vector.cache_info().misses == before + 1


def test_a_folder_with_no_model_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        Embedder(str(tmp_path))
