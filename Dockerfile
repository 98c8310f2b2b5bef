# Paceline for the CPU. See docs/deploying.md.
#   docker build -t paceline .                                  # one process
#   docker build -t paceline --build-arg EXTRAS='[ray]' .       # with --replicas
FROM python:3.11-bookworm AS build
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY kernels kernels
COPY src src
# Every instruction set is compiled in, so the image does not depend on the CPU that built it.
RUN python -m venv /opt/paceline && /opt/paceline/bin/pip install --no-cache-dir ".${EXTRAS}"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/paceline /opt/paceline
RUN useradd --uid 1000 --create-home --home-dir /data paceline
USER 1000
WORKDIR /data
# Models, packed weights and batches all live under the home folder.
VOLUME /data
ENV HOME=/data PATH=/opt/paceline/bin:$PATH PACELINE_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["paceline"]
CMD ["serve"]
