# One image for the manager, the switches and the ranks. Build it from the project's root.
ARG BASE_IMAGE=python:3.15-slim
FROM ${BASE_IMAGE}
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# The dependencies come first, so that a change to the sources does not fetch them again.
WORKDIR /src
COPY pyproject.toml .
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
      > requirements.txt \
    && pip install --requirement requirements.txt

COPY README.md .
COPY dissector dissector
COPY prism prism
RUN pip install --no-deps .
COPY services/healthcheck.py services/workload.py /opt/prism/
WORKDIR /

ENV OPENBLAS_NUM_THREADS=1
CMD ["prism", "--help"]
