"""Concurrent clients against a tagger's deployment on loopback. Each answer is compared with that of `predict`."""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ner_trainer import read_corpus
from ner_trainer.azure.endpoint import read_deployment
from ner_trainer.azure.local.endpoint import serving
from ner_trainer.serving.answering import Limits

BAD_EVERY = 10


def client(server, number, sentences, bad_bodies, deadline):
    """Its requests as (texts, status, answers, seconds). No two texts are alike, so a swap cannot go unseen."""
    done = []
    while time.monotonic() < deadline:
        turn = len(done) + 1
        if turn % BAD_EVERY:
            places = range(1 + turn % 3)
            texts = [f"{sentences[(97 * number + turn + at) % len(sentences)]} ({number}.{turn}.{at})" for at in places]
            body = json.dumps({"text": texts}).encode()
        else:
            texts, body = None, bad_bodies[(number + turn // BAD_EVERY) % len(bad_bodies)]
        started = time.monotonic()
        try:
            status, answers = server.send(body, timeout=90)
        except (OSError, http.client.HTTPException):
            status, answers = None, None
        done.append((texts, status, json.loads(answers) if status == 200 else [], time.monotonic() - started))
    return done


def predicted(model, texts):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    command = [sys.executable, "-m", "ner_trainer", "predict", model, "--format", "jsonl"]
    output = subprocess.run(command, input=lines.encode(), stdout=subprocess.PIPE, check=True).stdout
    return {answer["text"]: answer for answer in map(json.loads, output.splitlines())}


def spans(answer):
    """Without the scores, whose last digit may vary with the batch."""
    return [(entity["start"], entity["end"], entity["label"]) for entity in answer["entities"]]


def measure(deployment_file, file, clients, seconds):
    deployment = read_deployment(deployment_file)
    limits = Limits.from_variables(deployment.variables)
    too_long = (json.dumps({"text": "a" * size}).encode() for size in (limits.max_characters + 1, limits.max_bytes))
    bad_bodies = [b'{"text": "Ada', b"", b'{"text": []}', b"\xff", *too_long]
    sentences = [" ".join(words) for words in read_corpus(file)["tokens"]]
    with tempfile.TemporaryDirectory() as folder, serving(deployment, deployment.model, Path(folder)) as server:
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(clients) as pool:
            each = pool.map(lambda number: client(server, number, sentences, bad_bodies, deadline), range(clients))
        requests = [request for done in each for request in done]
    good = [request for request in requests if request[0]]
    bad = [status for texts, status, *_ in requests if not texts]
    expected = predicted(deployment.model, [text for texts, *_ in good for text in texts])
    found = [answer for _, _, answers, _ in good for answer in answers]
    percentiles = statistics.quantiles((taken for *_, taken in good), n=100)
    return {
        "good_requests": len(good),
        "texts": len(expected),
        "entities": sum(len(answer["entities"]) for answer in found),
        "lost": sum(status != 200 for _, status, *_ in good),
        "mixed_up": sum(texts != [a["text"] for a in answers] for texts, status, answers, _ in good if status == 200),
        "unlike_predict": sum(spans(answer) != spans(expected[answer["text"]]) for answer in found),
        "bad_requests": len(bad),
        "bad_without_400": sum(status != 400 for status in bad),
        "median_seconds": round(percentiles[49], 3),
        "p99_seconds": round(percentiles[98], 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("deployment", type=Path, help="The deployment.yml of a local model.")
    parser.add_argument("file", help="A labelled file, whose sentences are sent.")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    print(json.dumps(measure(options.deployment, options.file, options.clients, options.seconds)))


if __name__ == "__main__":
    main()
