#!/usr/bin/env bash
# What Binder does with this repository, as far as it goes without Docker: `make binder`.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2; exit 1; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/repo"
git ls-files -z | xargs -0 cp --parents --target-directory "$work/repo"
cd "$work/repo"

micromamba create --yes --quiet --prefix "$work/env" --file binder/environment.yml
export PATH="$work/env/bin:$PATH" CUDA_VISIBLE_DEVICES="" TRITON_CACHE_DIR="$work/cache"
binder/postBuild
for notebook in notebooks/*.ipynb; do
    python tools/peak_memory.py 1500 python -m pytest --quiet --nbval "$notebook"
done

python -m venv "$work/repo2docker"
"$work/repo2docker/bin/pip" install --quiet jupyter-repo2docker
"$work/repo2docker/bin/repo2docker" --no-build --user-id 1000 --user-name jovyan . >"$work/Dockerfile"
grep --max-count 1 'binder/environment.yml' "$work/Dockerfile"
grep 'binder/postBuild' "$work/Dockerfile"
echo "The book runs in Binder's environment, and repo2docker finds both of its files."
