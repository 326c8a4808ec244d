# From the top of a clone: docker build -f launch/Dockerfile -t IMAGE .
# torch's wheels bring CUDA, NCCL and Triton, so plain Python is base enough.
FROM python:3.11-slim

# torch.compile and Triton need g++ at run time. libibverbs lets NCCL use InfiniBand.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/maskwright
RUN pip install --no-cache-dir -c /opt/maskwright/constraints.txt '/opt/maskwright[curate,dask,gcs,s3]'

# A pod may run as any user, who then has no home and cannot write beside the code.
ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["maskwright", "--help"]
