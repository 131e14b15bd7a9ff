# Copy to .github/workflows/. It compiles a model with no GPU, tests it, and pushes one image for x86_64 and aarch64.
# It expects qcompile's source in vendor/qcompile, for example as a submodule.
name: Build the model

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
  REVISION: main # name a commit, for the same bytes every time
  TARGETS: sm86,sm90,sm121,cpu
  # Runners differ in their processors. These make the compiler's reference round alike on them.
  MKL_CBWR: COMPATIBLE
  ATEN_CPU_CAPABILITY: avx2

jobs:
  bundle:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the compiler
        run: pip install --no-cache-dir --constraint vendor/qcompile/constraints.txt ./vendor/qcompile

      - name: Restore the kernels and the last bundle
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/qcompile
            bundle
          key: qcompile-${{ github.run_id }}
          restore-keys: qcompile-

      - name: Compile
        run: |
          qcompile "$MODEL" --revision "$REVISION" --quantize int8 --target "$TARGETS" -o bundle --json > build.json
          jq -r '.report.warnings[] | "::warning::" + .' build.json

      - name: Test it with its own requirements alone
        run: |
          python -m venv "$RUNNER_TEMP/serving"
          "$RUNNER_TEMP/serving/bin/pip" install --requirement bundle/requirements.txt
          "$RUNNER_TEMP/serving/bin/python" bundle --check --device cpu

      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - name: Push the image, tagged with the bundle's hash
        env:
          IMAGE: ${{ vars.REGISTRY }}/model
        run: |
          tag=$(jq -r '.sha256[:16]' build.json)
          docker buildx build --platform linux/amd64,linux/arm64 --tag "$IMAGE:$tag" --push bundle
