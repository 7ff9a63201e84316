"""Refuse and record every connection beyond loopback. Its folder is on PYTHONPATH, so child processes load it too."""

import atexit
import gc
import ipaddress
import os
import socket
import sys
from urllib.parse import urlsplit

HUB_DOMAINS = (".huggingface.co", ".hf.co")
hub_addresses = set()
real_getaddrinfo = socket.getaddrinfo


def is_local(host):
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "", "localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


def is_allowed_download(host):
    if not os.environ.get("TESTS_MAY_DOWNLOAD"):
        return False
    relays = {urlsplit(os.environ.get(name, "")).hostname for name in ("HF_ENDPOINT", "HTTPS_PROXY", "https_proxy")}
    return f".{host}".endswith(HUB_DOMAINS) or host in relays | hub_addresses


def check(host):
    host = host.decode() if isinstance(host, bytes) else host
    if is_local(host) or is_allowed_download(host):
        return
    # Recorded as well as raised, since libraries swallow connection errors.
    with open(os.environ["TESTS_CONNECTION_LOG"], "a") as log:  # noqa: PTH123
        print(host, file=log)
    raise PermissionError(f"tests may not connect to {host}")


def audit(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        check(arguments[1][0])
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        check(arguments[0])


def getaddrinfo(host, *arguments, **keywords):
    found = real_getaddrinfo(host, *arguments, **keywords)
    if is_allowed_download(host):
        hub_addresses.update(entry[4][0] for entry in found)
    return found


if "TESTS_CONNECTION_LOG" in os.environ:
    sys.addaudithook(audit)
    socket.getaddrinfo = getaddrinfo
    # Collecting garbage among torch's and transformers' modules is a third of the time that a process takes to start.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
