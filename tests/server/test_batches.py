"""`plancha run-batch`, and /v1/batches through OpenAI's client."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
from click.testing import CliRunner

from plancha import PlanchaError
from plancha.cli import plancha
from plancha.server.batches import routes
from plancha.server.batches.journal import Journal
from plancha.server.batches.lines import BatchFile
from tests.support.loading import load_generator
from tests.support.servers import PLANCHA, running, scrape, serving, wait_until

FIXTURE = Path(__file__).parents[1] / "fixtures/batches-v1"
CHAT = "/v1/chat/completions"


def line(name, text="hi", url=CHAT, **body):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4} | body
    return json.dumps({"custom_id": str(name), "method": "POST", "url": url, "body": body})


def rows(content):
    return [json.loads(each) for each in content.splitlines()]


def answers(results):
    return [
        (each["id"], each["custom_id"], each["response"]["body"]["choices"]) for each in results
    ]


def run_batch(*arguments):
    result = CliRunner().invoke(
        plancha, ["run-batch", *map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def start(client, lines):
    file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h").id


def unfinished(url):
    metrics = scrape(url)
    return metrics["num_requests_waiting"] + metrics["num_requests_running"]


def ended(client, key):
    wait_until(lambda: client.batches.retrieve(key).status in ("completed", "cancelled", "failed"))
    return client.batches.retrieve(key)


def test_each_bad_line_fails_alone_and_results_keep_their_order(
    tiny_model, tiny_embedder, tmp_path
):
    embedding = json.dumps(
        {"custom_id": "e", "url": "/v1/embeddings", "body": {"input": "a\u2028b"}},
        ensure_ascii=False,
    )
    bad = {
        "{": "not valid JSON",
        "[]": "object",
        '{"url": "/v1/embeddings"}': "custom_id",
        line("z"): "same custom_id",
        line("u", url="/v1/load_lora_adapter"): "its url must be",
        line("s", stream=True): "streamed",
        line("t", temperature=9): "temperature",
        line("m", model="absent"): "does not exist",
        line("l", "a" * 2000): "maximum context length",
    }
    content = "\r\n".join([line("z", "z"), "", embedding, *bad, line("a", "a")]).encode("utf-8-sig")
    (tmp_path / "in").write_bytes(content + b'\n{"custom_id": "\xff"}\n')
    run_batch(tiny_model, tiny_embedder, "-i", tmp_path / "in", "-o", tmp_path / "out")
    first, embedded, *failed, last, undecodable = rows((tmp_path / "out").read_bytes())
    assert [(x["custom_id"], x["error"]) for x in (first, embedded, last)] == [
        (x, None) for x in "zea"
    ]
    assert len(embedded["response"]["body"]["data"][0]["embedding"]) == 96
    for result, complaint in zip([*failed, undecodable], [*bad.values(), "utf-8"], strict=True):
        assert complaint in result["error"]["message"] and result["response"]["status_code"] >= 400
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_prompts_that_begin_alike_are_neighbours(tmp_path, encoding):
    texts = [f"document {at % 3}, question {at}" for at in range(9)]
    (tmp_path / "in").write_text(
        "\n".join(line(at, text) for at, text in enumerate(texts)), encoding
    )
    assert [each.custom_id for each in BatchFile.read(tmp_path / "in").lines] == [*"036147258"]


def test_a_batch_that_is_killed_twice_ends_as_an_unbroken_one(tiny_model, tmp_path):
    (source := tmp_path / "in").write_text(
        "\n".join(line(at, f"q{at}", temperature=1) for at in range(500))
    )
    arguments, partial = (
        ["--model", tiny_model, "-i", source, "-o", tmp_path / "out"],
        tmp_path / "out.partial",
    )
    for least in (20, 60):
        with running(
            *PLANCHA, "run-batch", *arguments, "--max-inflight", 1, "--threads", 1
        ) as process:
            wait_until(
                lambda least=least: partial.exists() and partial.read_bytes().count(b"\n") > least
            )
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(PlanchaError, match="another process"):
                run_batch(*arguments)
        partial.write_bytes(partial.read_bytes()[:-9])  # as if it had died in mid-line
    with pytest.raises(PlanchaError, match="whose models or flags differed"):
        run_batch(*arguments, "-q", "q8")
    run_batch(*arguments)
    run_batch(*arguments[:-1], tmp_path / "unbroken")
    resumed = answers(rows((tmp_path / "out").read_bytes()))
    assert resumed == answers(rows((tmp_path / "unbroken").read_bytes()))
    assert [name for _, name, _ in resumed] == list(map(str, range(500)))


def test_openais_client_runs_a_batch_and_manages_its_files(tiny_model, tmp_path):
    with serving(load_generator(tiny_model), batch_dir=str(tmp_path)) as url:
        client = client_of(url)
        batch = ended(
            client, start(client, [line("a", seed=1), "oops", line("b", url="/v1/completions")])
        )
        assert (batch.status, batch.request_counts.to_dict()) == (
            "completed",
            {"total": 3, "completed": 1, "failed": 2},
        )
        [result] = rows(client.files.content(batch.output_file_id).text)
        live = httpx.post(url + CHAT, json=json.loads(line("a", seed=1))["body"]).json()
        assert result["response"]["body"]["choices"] == live["choices"]
        assert [
            each["custom_id"] for each in rows(client.files.content(batch.error_file_id).text)
        ] == [None, "b"]

        empty = ended(client, start(client, [" "]))
        assert "no requests" in empty.errors.data[0].message
        assert [each.id for each in client.batches.list(limit=1)] == [empty.id, batch.id]
        assert client.files.delete(batch.input_file_id).deleted
        assert [each.id for each in client.files.list(purpose="batch")] == [empty.input_file_id]
        for key in (batch.input_file_id, "lock", "..%2Flock"):
            assert httpx.get(f"{url}/v1/files/{key}/content").status_code == 404
        with pytest.raises(openai.BadRequestError, match="cannot be cancelled"):
            client.batches.cancel(batch.id)
        with (
            pytest.raises(PlanchaError, match="another process"),
            serving(load_generator(tiny_model), batch_dir=str(tmp_path)),
        ):
            pass


def test_a_batch_sits_out_for_live_traffic_survives_a_restart_and_can_be_cancelled(
    tiny_model, tmp_path
):
    generator, steps = load_generator(tiny_model, speculation=False), []
    run, allowed = generator.engine.backend.run, threading.Event()

    def watched(batch):
        steps.append([chunk.start for chunk in batch.chunks])
        allowed.wait()
        return run(batch)

    generator.engine.backend.run = watched
    lines = [line(at, max_tokens=1 if at < 3 else 60, ignore_eos=True) for at in range(2000)]
    with serving(generator, batch_dir=str(tmp_path)) as url, ThreadPoolExecutor(1) as pool:
        try:
            key = start(client := client_of(url), lines)
            wait_until(lambda: unfinished(url) == 32)
            live = pool.submit(
                httpx.post,
                f"{url}/v1/completions",
                json={"prompt": [7] * 200, "max_tokens": 9, "ignore_eos": True},
            )
            wait_until(lambda: unfinished(url) == 33)
        finally:
            allowed.set()
        assert live.result().is_success
        assert [starts for starts in steps if max(starts) >= 200][:8] == [
            [at] for at in range(200, 208)
        ]
        wait_until(lambda: client.batches.retrieve(key).request_counts.completed >= 3)
    with serving(load_generator(tiny_model), batch_dir=str(tmp_path)) as url:
        client = client_of(url)
        waiting = start(client, lines[:1])
        with pytest.raises(openai.BadRequestError, match="needs that file"):
            client.files.delete(client.batches.retrieve(key).input_file_id)
        assert client.batches.cancel(waiting).status == "cancelled"
        client.batches.cancel(key)
        batch = ended(client, key)
        names = [
            each["custom_id"] for each in rows(client.files.content(batch.output_file_id).text)
        ]
    assert batch.status == "cancelled" and names[:3] == [*"012"]
    assert len({*names}) == len(names) == batch.request_counts.completed < 2000


def test_uploads_are_off_by_default_and_bounded(url, tiny_model, tmp_path, monkeypatch):
    assert "--batch-dir" in httpx.get(f"{url}/v1/files").text
    monkeypatch.setattr(routes, "MAX_FILE_BYTES", 1000)
    with serving(load_generator(tiny_model), batch_dir=str(tmp_path)) as own:
        large = httpx.Request(
            "POST", f"{own}/v1/files", files={"file": b"a" * 2000}, data={"purpose": "batch"}
        )
        kind = {"content-type": large.headers["content-type"]}
        for content in (large.read(), iter([large.read()])):
            assert httpx.post(large.url, content=content, headers=kind).status_code == 413
        assert httpx.post(large.url, content=b"junk", headers=kind).status_code == 400
        assert (
            httpx.post(large.url, files={"file": b"a"}, data={"purpose": "vision"}).status_code
            == 400
        )
    assert [each.name for each in tmp_path.iterdir()] == ["lock"]


def test_a_folder_of_version_1_opens_and_its_batch_goes_on(tiny_model, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    with serving(load_generator(tiny_model), batch_dir=str(tmp_path)) as url:
        [batch] = (client := client_of(url)).batches.list()
        stored, fresh = rows(client.files.content(ended(client, batch.id).output_file_id).text)
    [journal] = FIXTURE.glob("*.journal")
    assert stored == rows(journal.read_text())[1]["result"] and fresh["custom_id"] == "second"


def test_a_journal_from_a_later_release_is_left_alone(tmp_path):
    (path := tmp_path / "journal").write_text(
        later := '{"format": "plancha batch journal", "version": 2}\n'
    )
    with pytest.raises(PlanchaError, match="later release"):
        Journal(path, {})
    assert path.read_text() == later


def test_a_batch_takes_its_models_from_a_config_file(tiny_model, tiny_embedder, tmp_path):
    models = [str(tiny_model), {"model": str(tiny_embedder), "served-model-name": "own"}]
    request = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}}
    config, source, output = (tmp_path / name for name in ("config", "in", "out"))
    config.write_text(json.dumps({"models": models}))
    source.write_text(json.dumps(request))
    run_batch("--config", config, "-i", source, "-o", output)
    assert json.loads(output.read_text())["response"]["body"]["model"] == "own"
