#!/busybox sh
# The guest's first process: mounts the machine's files as its root, then runs /job there.
set -e
/busybox mkdir -p /bin /proc /lower /changes /root
/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc

# One kernel has virtio_pci built in. A module that is really missing fails the mounts below.
for module in virtio_pci 9pnet_virtio 9p overlay; do modprobe "$module" 2>/dev/null || true; done

options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$options,ro,cache=loose" machine /lower
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/lower,upperdir=/changes/upper,workdir=/changes/work overlay /root

mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t bpf bpf /root/sys/fs/bpf
mount -t cgroup2 cgroup2 /root/sys/fs/cgroup
mount -t devtmpfs devtmpfs /root/dev
ln -s /proc/self/fd /root/dev/fd
mkdir /root/dev/shm /root/dev/pts
mount -t tmpfs tmpfs /root/dev/shm
mount -t devpts devpts /root/dev/pts
mount -t tmpfs tmpfs /root/run

mkdir -p /root/run/vm/exchange
mount -t 9p -o "$options" exchange /root/run/vm/exchange
cp /busybox /job /root/run/vm
ln -s busybox /root/run/vm/modprobe
echo /run/vm/modprobe >/proc/sys/kernel/modprobe
hostname guest
ip link set lo up
stty -onlcr

exec switch_root /root /run/vm/busybox sh /run/vm/job
