"""The settings of the server that these tests share."""

KEY = "key-of-the-test-server"
CREATIVE = {"gamma": 0.3, "control_tokens": "mix"}
STORY = [{"role": "user", "content": "Write a story."}]

# The smallest good body for each route that generates.
ROUTES = {
    "/v1/chat/completions": {"messages": STORY, "max_tokens": 1},
    "/v1/chat/completions/batch": {"messages": [STORY], "max_tokens": 1},
    "/v1/completions": {"prompt": "Once", "max_tokens": 1},
    "/v1/responses": {"input": "Write a story.", "max_output_tokens": 1},
    "/v1/messages": {"model": "pair", "messages": STORY, "max_tokens": 1},
    "/invocations": {"messages": STORY, "max_tokens": 1},
}
