FROM vllm/vllm-openai:v0.36.0 AS source
COPY . /opt/conformative
WORKDIR /opt/conformative
ENV HOME=/home/vllm \
    USER=vllm \
    VLLM_NO_USAGE_STATS=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    NUMBA_CACHE_DIR=/home/vllm/.cache/vllm/numba \
    TRITON_CACHE_DIR=/home/vllm/.cache/vllm/triton
# A new volume takes its owner and mode from the folder that it covers.
RUN install -d -o 2000 -g 0 -m 775 /home/vllm/.cache/huggingface /home/vllm/.cache/vllm

# Apart from the server's image, because mauve-text is under the GPL.
FROM source AS evaluate
RUN uv pip install --system --no-cache --constraints requirements.lock ".[eval]"
USER 2000:0
WORKDIR /home/vllm
ENTRYPOINT ["conformative"]

FROM source AS server
# No lock file here: the image's own builds of torch and the CUDA libraries must stay.
RUN uv pip install --system --no-cache ".[server]"
USER 2000:0
WORKDIR /home/vllm
ENV CONFORMATIVE_DEVICE=gpu
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60m \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["conformative", "serve", "--host=0.0.0.0"]
