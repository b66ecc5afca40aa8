# From the repository's root: docker build -f examples/cluster/Dockerfile -t injectbench:latest .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path .

FROM debian:bookworm-slim
# HTTPS needs the system's certificates, and downloads need a home to be cached in.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home --uid 1000 injectbench
COPY --from=build /usr/local/cargo/bin/injectbench /usr/local/bin/
USER 1000
WORKDIR /home/injectbench
ENTRYPOINT ["injectbench"]
