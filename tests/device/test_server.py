"""`monokernel serve` as a process, on the CUDA device."""

from tests.runtime.server.harness import agent_gguf, converse, in_a_process


def test_the_official_client_completes_a_conversation_with_a_tool_result(tmp_path):
    with in_a_process(agent_gguf(tmp_path / "agent.gguf"), "--device", "cuda", "-c", 256) as clients:
        assert clients.http.get("/health").json() == {"status": "ok", "device": "cuda:0"}
        converse(clients, stream=False)
        converse(clients, stream=True)
