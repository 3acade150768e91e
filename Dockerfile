FROM python:3.15.1-slim-trixie

ENV PIP_NO_CACHE_DIR=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1
WORKDIR /src

# The CPU build of torch: PyPI's brings several GB of CUDA. With a GPU, the model runs in SGLang's container.
COPY constraints.txt .
RUN pip install -c constraints.txt --index-url https://download.pytorch.org/whl/cpu torch

COPY . .
RUN pip install -c constraints.txt .

RUN useradd --uid 1000 --create-home ragcache && install -d -o ragcache -m 700 /data /models
USER ragcache
WORKDIR /data
ENV RAGCACHE_KB=/data/kb HF_HOME=/models

EXPOSE 8000
# The first start downloads the models.
HEALTHCHECK --interval=10s --start-period=30m CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
CMD ["ragcache", "serve", "--host", "0.0.0.0", "--port", "8000", "--api-key-file", "/data/api-key", "--demo"]
