# An image that runs job files, as configs/cluster/kubernetes.yml does, or serves a model.
#
#   scripts/release --wheel all
#   docker build --file scripts/Dockerfile --tag ortq out/release
FROM python:3.13-slim
RUN --mount=target=/wheels pip install --no-cache-dir /wheels/ortq-*"$(uname -m)".whl \
    && useradd --create-home --uid 1000 ortq
USER 1000
WORKDIR /home/ortq
ENTRYPOINT ["ortq"]
