FROM python:3.11-slim
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[trino]" \
    && useradd --create-home lanescope && install -d -o lanescope /data
USER lanescope
ENV LANESCOPE_STORE=/data
VOLUME /data
EXPOSE 4317 4318 8501
ENTRYPOINT ["lanescope"]
CMD ["--help"]
