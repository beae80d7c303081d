# The CPU service. See docs/deployment.md.

FROM python:3.12-slim AS wheel
WORKDIR /srv/source
COPY pyproject.toml README.md LICENSE ./
COPY export export
COPY kernels kernels
COPY runtime runtime
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /srv/wheel .

FROM python:3.12-slim AS bundle
COPY --from=wheel /srv/wheel /srv/wheel
RUN python -m pip install --no-cache-dir "$(ls /srv/wheel/*.whl)[cpu,export]"
ARG PRESET=fast
RUN ovdet build --target cpu --preset "$PRESET" --out /srv/bundle

FROM python:3.12-slim
COPY --from=wheel /srv/wheel /srv/wheel
RUN python -m venv /srv/venv && /srv/venv/bin/pip install --no-cache-dir "$(ls /srv/wheel/*.whl)[cpu,serve]"
COPY --from=bundle /srv/bundle /srv/bundle
ENV PATH=/srv/venv/bin:$PATH
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --start-period=120s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["ovdet", "serve", "--bundle", "/srv/bundle", "--host", "0.0.0.0"]
