FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv /opt/taillens && /opt/taillens/bin/pip install --no-cache-dir /src
# numba reuses machine code only on the CPU that it was made for, so it is made for any.
ENV NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/opt/taillens/numba
RUN /opt/taillens/bin/python -c "from taillens_diagnosis.simulator.replay import warm_up; warm_up()" \
    && chmod -R a+rX /opt/taillens/numba

FROM python:3.11-slim
COPY --from=build /opt/taillens /opt/taillens
RUN useradd --uid 10001 --user-group --no-create-home taillens && install -d -o taillens -g taillens /data
# Only /data and /tmp are written. The store is in a subfolder, which this user owns whoever owns the volume.
ENV PATH=/opt/taillens/bin:$PATH HOME=/tmp TAILLENS_DATA_DIR=/data/store \
    NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/tmp/numba
USER 10001:10001
VOLUME /data
EXPOSE 8501 4317 4318
# numba ignores a cache that it cannot write to, so it gets a copy. With exec, SIGTERM reaches the server.
ENTRYPOINT ["sh", "-c", "cp -R /opt/taillens/numba /tmp/ && exec taillens \"$@\"", "taillens"]
CMD ["serve", "--host", "0.0.0.0"]
