"""Real vLLM and SGLang servers on a CPU. Use them only in a namespace from `isolated`."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from support.programs import ROOT, free_ports, wait_for

PROMPT = [5, 81, 17, 200, 33, 9, 140, 61] * 5
Reply = collections.namedtuple("Reply", "tokens logprobs versions")


class Server:
    """It starts at once. `with` waits until it answers, and ends it afterwards."""

    def __init__(self, folder, *options, port=None, settings=None, **variables):
        """`settings` go into WEIGHTPULSE_WORKER. By default, calls may name any stream."""
        self.port = port or free_ports(1)[0]
        self.address = f"http://127.0.0.1:{self.port}"
        environment = {
            **os.environ,
            "PYTHONPATH": f"{ROOT}/tests/engines/cpu:{ROOT}/tests",
            "PYTHONDONTWRITEBYTECODE": "",
            "DO_NOT_TRACK": "1",
            "TORCHDYNAMO_DISABLE": "1",
            "WEIGHTPULSE_WORKER": json.dumps(settings or {"any_url": True}, default=str),
            **self.VARIABLES,
            **variables,
        }
        command = [
            ROOT / f"build/{self.NAME}/bin/python",
            *self.COMMAND.split(),
            folder,
            *f"--host 127.0.0.1 --port {self.port} {self.OPTIONS}".split(),
            *([] if (folder / "tokenizer.json").exists() else ["--skip-tokenizer-init"]),
            *options,
        ]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            list(map(str, command)),
            env={name: str(value) for name, value in environment.items() if value is not None},
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self):
        def is_up():
            assert self._process.poll() is None, self.log()
            try:
                self.call("v1/models")
                return self.status()
            except urllib.error.HTTPError as error:
                return error.code == 404
            except OSError:
                return False

        wait_for(is_up, 900, period=0.5)
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(self.log(40_000))

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def exit_status(self):
        return self._process.wait(600)

    def status(self):
        return self.call("v1/weightpulse")

    def await_version(self, sequence):
        wait_for(lambda: (self.status()["version"] or {}).get("sequence") == sequence)

    def answers(self, route, body=None):
        """The HTTP status."""
        try:
            self.call(route, body)
        except urllib.error.HTTPError as error:
            return error.code
        return 200

    def log(self, most=6000):
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), most, max(0, size - most)).decode(errors="replace")

    def open(self, route, body=None):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.address}/{route}", data, headers)
        return urllib.request.urlopen(request, timeout=300)

    def call(self, route, body=None):
        with self.open(route, body) as reply:
            text = reply.read()
            return json.loads(text) if "json" in reply.headers.get("Content-Type", "") else text

    def logprobs(self, tokens=4, **more):
        return self.generate(tokens, **more).logprobs

    def stream(self, tokens):
        """Yield the text of each event, as it arrives."""
        with self.open(*self.request(tokens, PROMPT, stream=True)) as reply:
            yield from (line[6:] for line in reply if line.startswith(b"data: {"))

    def while_generating(self, work, tokens=150):
        """Return what `work` gives, while requests are under way that must all end whole."""
        pool = ThreadPoolExecutor()
        requests = [pool.submit(self.logprobs, tokens) for _ in range(2)]
        pool.shutdown(wait=False)
        self.logprobs(1)
        assert not any(each.done() for each in requests)
        result = work()
        assert [len(each.result()) for each in requests] == [tokens] * 2
        return result


def versions_in(reply):
    return [span["version"] for span in reply["weight_versions"]]


class Vllm(Server):
    NAME, key = "vllm", ""
    COMMAND = "-m vllm.entrypoints.cli.main serve"
    OPTIONS = (
        "--enforce-eager --max-model-len 1024 --max-num-seqs 8 --block-size 32 "
        "--kv-cache-memory-bytes 200000000 --generation-config vllm"
    )
    VARIABLES = {  # noqa: RUF012
        "VLLM_PLUGINS": "weightpulse,torch_cpu,torch_cpu_shims",
        "VLLM_SERVER_DEV_MODE": "1",  # For the probes.
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_SIM_MULTI_NUMA": "0",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    EXTENSION = ("--worker-extension-cls", "engines.probe.Probe")
    PLUGIN = (
        *("--worker-extension-cls", "engines.probe.Extension"),
        *("--weight-transfer-config", '{"backend": "weightpulse"}'),
    )
    RANKS = "--tensor-parallel-size"

    def version(self):
        return self.call("weight_info")["weight_version"]

    def request(self, tokens, prompt, **more):
        sampling = {"max_tokens": tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        return "inference/v1/generate", {**more, "token_ids": prompt, "sampling_params": sampling}

    def generate(self, tokens=4, prompt=PROMPT, **more):
        (choice,) = self.call(*self.request(tokens, prompt, **more))["choices"]
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        return Reply(choice["token_ids"], logprobs, versions_in(choice))

    def clear_cache(self):
        self.call("reset_prefix_cache", {})

    def probe(self, method, *arguments):
        body = {"method": method, "args": list(map(str, arguments))}
        return self.call("collective_rpc", body)["results"]


class OlderVllm(Vllm):
    """vLLM 0.24, in verl's environment. Its replies name no versions."""

    NAME = "verl"

    def version(self):
        return str(self.status()["version"]["sequence"])

    def generate(self, tokens=4, prompt=PROMPT):
        (choice,) = self.call(*self.request(tokens, prompt))["choices"]
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        return Reply(choice["token_ids"], logprobs, None)


class Sglang(Server):
    NAME, key = "sglang", "a-key"
    COMMAND = "-m sglang.launch_server --model-path"
    OPTIONS = (
        "--device cpu --attention-backend torch_native --disable-overlap-schedule "
        "--grammar-backend none --skip-server-warmup --max-total-tokens 2048 "
        "--context-length 1024 --max-running-requests 4 --admin-api-key a-key"
    )
    VARIABLES = {  # noqa: RUF012
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
        "SGLANG_HOST_IP": "127.0.0.1",
    }
    EXTENSION = ()
    RANKS = "--tp-size"

    def version(self):
        return self.call("model_info")["weight_version"]

    def request(self, tokens, prompt, **more):
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return "generate", {**more, "input_ids": prompt, "sampling_params": sampling}

    def generate(self, tokens=4, prompt=PROMPT, **more):
        info = self.call(*self.request(tokens, prompt, return_logprob=True, **more))["meta_info"]
        logprobs, made, _ = map(list, zip(*info["output_token_logprobs"], strict=True))
        return Reply(made, logprobs, versions_in(info))

    def clear_cache(self):
        self.call("flush_cache?timeout=30", {})

    def checksums(self):
        """SGLang's own, of its model and its draft models."""
        return self.call("weights_checker", {"action": "checksum"})["per_engine_checksum"]
