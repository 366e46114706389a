#!/usr/bin/env bash
# It also runs on macOS, which has bash 3.2 and BSD's tools.
set -euo pipefail
project=$(cd "$(dirname "$0")" && pwd)
# `trainshed build` runs this script too. It gives its own name, and has no commit.
called=${BUILD_COMMAND:-./build.sh} revision=${BUILD_REVISION:-}
me=${called#./}

EFA_VERSION=1.51.0
EFA_SHA256=83993044fa4df3dc2f8b5c2f7051d61b9689441be023a2c92ea51d3f53f2465c

usage() {
    cat <<TEXT
usage: ./build.sh cpu|gpu [OPTION...]

Builds the image trainshed:cpu or trainshed:gpu, and runs a job in it before it gets that name.

  --framework NAME     torch or tensorflow alone, which is smaller. The name gains -NAME.
  --requirements FILE  installs your own packages too, beside torch if the image has it
  --project NAME       the name gains -for-NAME, which keeps those packages apart
  --shared-ssh-key     puts a private SSH key into the image, which SDK v3's own MPI driver needs.
                       The name gains -shared-key. docs/image.md has a better way.
  --dry-run            prints what would be done

For gpu:
  --cuda 13|12         12 suits older drivers and V100s, and the name gains -cuda12 (default: 13)
  --efa-url URL        a mirror of AWS's EFA installer (default: AWS's own, version $EFA_VERSION)
  --efa-sha256 DIGEST  that archive's checksum, if it is of another version
  --no-efa             leaves EFA out

To ECR:
  --push               pushes it under its name and its commit, and prints the URIs
  --repository NAME    which is created if need be (default: trainshed)
  --region REGION      (default: AWS_REGION, else that of your AWS settings)
  --registry HOST      another address for the account's registry, such as its dual-stack one

  BUILD_NETWORK    the network for the build's downloads, such as host
  TORCH_INDEX_URL  where torch's CPU build is (default: PyTorch's own index)
  TORCH_EXTRAS     more packages from that index (default: torchvision; may be empty)
  PYTHON           a Python with boto3, for --push (default: .venv's, else python3)
TEXT
}

refuse() {
    printf '%s: %s\n%s --help lists the options.\n' "$me" "$1" "$called" >&2
    exit 2
}

# Every build but the GPU one for torch imports TensorFlow, which aborts without AVX. The loader
# asks the emulated CPU itself, whereas /proc/cpuinfo may be the real one's.
check_emulation() {
    local levels
    if ! levels=$(docker run --rm --platform linux/amd64 --network none debian:bookworm-slim \
        /lib64/ld-linux-x86-64.so.2 --help); then
        echo "$me: this $architecture Docker engine could not run an x86-64 container." >&2
        echo "Turn on its emulation, or use an x86-64 Linux machine." >&2
        exit 1
    fi
    if [[ $flavour-$framework != gpu-torch && $levels != *'x86-64-v3 (supported'* ]]; then
        cat >&2 <<TEXT
$me: this $architecture Docker engine emulates x86-64 without AVX, which TensorFlow needs.
Do one of these:
- Use an x86-64 Linux machine. To build and push from here, set DOCKER_HOST=ssh://USER@HOST.
- Turn Rosetta off in Docker's settings. QEMU 7.2 and later have AVX, but are far slower.
- Build without TensorFlow: $called gpu --framework torch. That image runs on CPUs too.
TEXT
        exit 1
    fi
    echo "$me: this $architecture Docker engine emulates x86-64, so the build is slow." >&2
}

flavour='' framework=all requirements='' shared_key='' dry_run='' push='' cuda=''
efa_url='' efa_sha256='' no_efa='' repository='' region='' registry='' for_project=''
while (($#)); do
    if [[ $1 == --*=* ]]; then set -- "${1%%=*}" "${1#*=}" "${@:2}"; fi
    case $1 in
        cpu | gpu) flavour=$1 ;;
        --framework | --requirements | --cuda | --efa-url | --efa-sha256 | --repository | --region | --registry)
            [[ ${2:-} ]] || refuse "$1 needs a value."
            variable=${1#--}
            printf -v "${variable//-/_}" %s "$2"
            shift
            ;;
        --project)
            [[ ${2:-} =~ ^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$ ]] ||
                refuse "--project needs a name of up to 63 letters, digits and hyphens."
            for_project=$2
            shift
            ;;
        --shared-ssh-key) shared_key=yes ;;
        --dry-run) dry_run=yes ;;
        --no-efa) no_efa=yes ;;
        --push) push=yes ;;
        -h | --help) usage && exit ;;
        *) refuse "unknown argument: $1" ;;
    esac
    shift
done

[[ $flavour ]] || refuse "say which image to build: cpu or gpu."
[[ $framework =~ ^(all|torch|tensorflow)$ ]] || refuse "--framework must be torch or tensorflow."
[[ $cuda =~ ^(12|13)?$ ]] || refuse "--cuda must be 13 or 12."
[[ $flavour == gpu || -z $cuda$efa_url$efa_sha256$no_efa ]] || refuse "--cuda and EFA are for the gpu image."
[[ -z $efa_url || -z $no_efa ]] || refuse "--efa-url and --no-efa disagree."
[[ -z $efa_sha256 || $efa_url ]] || refuse "--efa-sha256 needs --efa-url."
[[ $efa_sha256 =~ ^([0-9a-fA-F]{64})?$ ]] || refuse "--efa-sha256 must be 64 hexadecimal digits."
[[ $framework$cuda != tensorflow13 ]] || refuse "TensorFlow has only a CUDA 12 build."
[[ $push || -z $repository$region$registry ]] || refuse "that option needs --push."
[[ -z $requirements || -f $requirements ]] || refuse "--requirements: there is no file $requirements."

tag=$flavour
if [[ $framework != all ]]; then tag+=-$framework; fi
if [[ $cuda == 12 ]]; then tag+=-cuda12; fi
tag+=${shared_key:+-shared-key}${for_project:+-for-$for_project}

arguments=("FRAMEWORK=$framework" "SHARED_SSH_KEY=$shared_key")
if [[ $flavour == cpu ]]; then
    arguments+=("TORCH_INDEX_URL=${TORCH_INDEX_URL:-}")
    arguments+=("TORCH_EXTRAS=${TORCH_EXTRAS-$(cat "$project/docker/locks/torch-extras.txt")}")
else
    if [[ $framework == tensorflow ]]; then cuda=12; fi
    efa_url=${efa_url:-https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_VERSION.tar.gz}
    if [[ $no_efa ]]; then efa_url=''; fi
    arguments+=("CUDA=${cuda:-13}" "EFA_URL=$efa_url" "EFA_SHA256=${efa_sha256:-$EFA_SHA256}")
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# A name, since under the containerd store Docker may not find the id that the build gives.
image=trainshed-unchecked:$$-$RANDOM
# SageMaker takes only linux/amd64, with Docker's media types and no attestations.
export DOCKER_BUILDKIT=1 BUILDX_NO_DEFAULT_ATTESTATIONS=1
build=(docker build --file "$project/Dockerfile.$flavour" --tag "$image" --platform linux/amd64)
build+=(--output 'type=image,oci-mediatypes=false' --network "${BUILD_NETWORK:-default}")
if [[ $requirements ]]; then
    cp "$requirements" "$work/requirements"
    build+=(--secret "id=requirements,src=$work/requirements")
    arguments+=("REQUIREMENTS_DIGEST=$(cksum <"$requirements")")
fi
for argument in "${arguments[@]}"; do build+=(--build-arg "$argument"); done

python=${PYTHON:-$(command -v "$project/.venv/bin/python" || echo python3)}
to_ecr=("$python" "$project/docker/push.py" "--repository=${repository:-trainshed}")
to_ecr+=("--region=$region" "--registry=$registry")
tags=("$tag")
if [[ $revision ]] ||
    revision=$(git -C "$project" describe --always --dirty --exclude '*' --abbrev=12 2>/dev/null); then
    tags+=("$tag-$revision")
fi

if [[ $dry_run ]]; then
    printf '%q ' "${build[@]}" "$project"
    printf '\nThen it would run a job in the image, and name it trainshed:%s.\n' "$tag"
    if [[ $push ]]; then
        echo "It would push to the ECR repository ${repository:-trainshed}, as: ${tags[*]}"
    fi
    exit
fi

if ! architecture=$(docker info --format '{{.Architecture}}' 2>/dev/null) || [[ -z $architecture ]]; then
    echo "$me: no Docker engine answers. Start one, or check DOCKER_HOST." >&2
    exit 1
fi
if [[ $architecture != x86_64 ]]; then check_emulation; fi
# So that missing credentials show now, and not after the build.
if [[ $push ]]; then "${to_ecr[@]}"; fi

"${build[@]}" "$project"
trap 'rm -rf "$work"; docker rmi "$image" >/dev/null || true' EXIT

# The job goes in through standard input, which also works with an engine on another machine.
# The variable and the option keep macOS's extended attributes out of it.
COPYFILE_DISABLE=1 tar -c -f - --no-xattrs -C "$project/docker/smoke" . |
    docker run --rm --interactive --platform linux/amd64 --network none "$image" \
        sh -c 'mkdir -p /opt/ml && tar -x --no-same-owner -C /opt/ml && exec train'

docker tag "$image" "trainshed:$tag"
echo "Built trainshed:$tag."
if [[ $push ]]; then "${to_ecr[@]}" "$image" "${tags[@]}"; fi
