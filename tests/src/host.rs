//! What the kernel says of a process, and limits to start one under. Each limit binds that child alone.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, io};

/// The CPUs that this process may use.
pub fn allowed_cpus() -> Vec<usize> {
    cpu_list(&fs::read_to_string("/proc/self/status").unwrap())
}

/// The name of each thread of a process, and the CPUs that it may use.
pub fn threads(pid: u32) -> Vec<(String, Vec<usize>)> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
    statuses.map(|status| (field(&status, "Name").to_owned(), cpu_list(&status))).collect()
}

/// What each descriptor of a process leads to, and its `O_` flags.
pub fn descriptors(pid: u32) -> BTreeMap<u32, (PathBuf, i32)> {
    let describe = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.parse().ok()?;
        let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{number}")).ok()?;
        Some((number, (fs::read_link(entry.path()).ok()?, i32::from_str_radix(field(&info, "flags"), 8).ok()?)))
    };
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().filter_map(describe).collect()
}

/// How many regions of shared memory a process has mapped or open.
pub fn shared_regions(pid: u32) -> usize {
    const NAME: &str = "/memfd:tickspool";
    let mapped = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().matches(NAME).count();
    mapped + descriptors(pid).values().filter(|(path, _)| path.to_string_lossy().starts_with(NAME)).count()
}

/// A memory figure of a process, such as `VmHWM` or `VmData`, in MiB.
pub fn memory_mib(pid: u32, figure: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    field(&status, figure).trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

/// Lets the command run on one CPU only, as `taskset` does.
pub fn confine_to_cpu(command: &mut Command, cpu: usize) {
    // SAFETY: all zeroes are the empty set, and `CPU_SET` checks its index.
    let set = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        set
    };
    // SAFETY: the closure makes one system call, with a pointer to its own set.
    unsafe { command.pre_exec(move || check(libc::sched_setaffinity(0, size_of_val(&set), &set))) };
}

/// Limits the command's locked memory, as `ulimit -l` does for a user who is not root.
pub fn limit_locked_memory(command: &mut Command, bytes: u64) {
    const CAP_IPC_LOCK: libc::c_ulong = 14;
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the closure makes only system calls, with a pointer to its own limit.
    unsafe {
        command.pre_exec(move || {
            // This capability lifts the limit. The call fails for other users, who do not have it.
            libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK, 0, 0, 0);
            check(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit))
        })
    };
}

/// Limits the command's open files, as `ulimit -n` does.
pub fn limit_open_files(command: &mut Command, count: u64) {
    let limit = libc::rlimit { rlim_cur: count, rlim_max: count };
    // SAFETY: the closure makes one system call, with a pointer to its own limit.
    unsafe { command.pre_exec(move || check(libc::setrlimit(libc::RLIMIT_NOFILE, &limit))) };
}

/// For a test that opens more connections than the usual soft limit allows.
pub fn raise_own_open_files_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call takes a pointer to the one limit, which outlives it.
    unsafe {
        check(libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit)).unwrap();
        limit.rlim_cur = limit.rlim_max;
        check(libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit)).unwrap();
    }
}

/// A second handle on each of this process's connections to `address`, of which there must be one.
pub fn connections_to(address: SocketAddr) -> Vec<TcpStream> {
    let copy = |number: u32| {
        // SAFETY: the call takes no pointer, and fails if the number has been closed meanwhile.
        let copy = unsafe { libc::fcntl(number as i32, libc::F_DUPFD_CLOEXEC, 0) };
        // SAFETY: a descriptor that the call returned is new, and nothing else owns it.
        (copy >= 0).then(|| unsafe { TcpStream::from_raw_fd(copy) })
    };
    let sockets = descriptors(std::process::id())
        .into_iter()
        .filter(|(_, (path, _))| path.to_string_lossy().starts_with("socket:"));
    let found = Vec::from_iter(
        sockets.filter_map(|(number, _)| copy(number)).filter(|it| it.peer_addr().is_ok_and(|it| it == address)),
    );
    assert!(!found.is_empty(), "there is no connection to {address}");
    found
}

/// Has a socket drop every packet that reaches it, so that to its peer its machine seems to have died.
pub fn cut_off(socket: &TcpStream) {
    let mut filter = [libc::sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: 0 }];
    let program = libc::sock_fprog { len: 1, filter: filter.as_mut_ptr() };
    let (value, length) = ((&raw const program).cast(), size_of_val(&program) as libc::socklen_t);
    // SAFETY: the pointer and the length are those of the program, which outlives the call, as its filter does.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, length) })
        .unwrap();
}

/// Makes `io_uring_setup` fail with `EPERM` for the command, as Docker's default seccomp profile does.
pub fn deny_io_uring(command: &mut Command) {
    fail_system_call(command, libc::SYS_io_uring_setup, libc::EPERM);
}

/// Makes `fallocate` fail for the command, as it does on ext3.
pub fn deny_fallocate(command: &mut Command) {
    fail_system_call(command, libc::SYS_fallocate, libc::EOPNOTSUPP);
}

fn fail_system_call(command: &mut Command, call: libc::c_long, error: i32) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, std::mem::offset_of!(libc::seccomp_data, nr) as u32),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | error as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: the closure makes only system calls, and the program that it points to outlives them.
    unsafe {
        command.pre_exec(move || {
            let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
            check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))?;
            check(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program))
        })
    };
}

/// One thread of a child process, which is halted until this is dropped.
#[derive(Debug)]
pub struct FrozenThread {
    id: libc::pid_t,
    /// Only the thread that began to trace it can let it go.
    _stays_here: std::marker::PhantomData<*const ()>,
}

/// Halts the shard's thread with this name where a stalled drive or socket would: in one of its waits for the kernel.
///
/// At an arbitrary instruction it could be holding a lock of the allocator. The other members of the process free
/// buffers that it has allocated, so they would halt too.
pub fn freeze_thread(pid: u32, name: &str) -> FrozenThread {
    const WAITS: [libc::c_long; 3] = [libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2, libc::SYS_io_uring_enter];
    let mut tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let task = tasks.find(|task| fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.trim_end() == name));
    let id = task.and_then(|task| task.file_name().to_str()?.parse().ok()).expect("a thread of that name");
    crate::wait_for("the thread to be in a wait", || {
        let frozen = FrozenThread::new(id);
        let call = fs::read_to_string(format!("/proc/{pid}/task/{id}/syscall")).unwrap();
        WAITS.contains(&call.split(' ').next()?.parse().ok()?).then_some(frozen)
    })
}

impl FrozenThread {
    /// A signal would halt every thread, so this one is traced, which a parent needs no privilege for.
    fn new(id: libc::pid_t) -> Self {
        trace(libc::PTRACE_SEIZE.into(), id).and_then(|()| trace(libc::PTRACE_INTERRUPT.into(), id)).unwrap();
        // SAFETY: the call takes a null pointer for a status that is not wanted.
        assert_eq!(unsafe { libc::waitpid(id, std::ptr::null_mut(), libc::__WALL) }, id);
        Self { id, _stays_here: std::marker::PhantomData }
    }
}

impl Drop for FrozenThread {
    fn drop(&mut self) {
        // It fails only if the process has died, which its owner reports.
        let _ = trace(libc::PTRACE_DETACH.into(), self.id);
    }
}

fn trace(request: libc::c_long, thread: libc::pid_t) -> io::Result<()> {
    // SAFETY: with no address and no data, a request touches no memory.
    check(unsafe { libc::syscall(libc::SYS_ptrace, request, libc::c_long::from(thread), 0usize, 0usize) } as i32)
}

/// Leaves no process behind, even if the test is killed.
pub(crate) fn end_with_this_thread(command: &mut Command) {
    // SAFETY: the closure makes one system call, which takes no pointer.
    unsafe { command.pre_exec(|| check(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL))) };
}

/// `pid` must be a child that has not been waited for, so that the number is still its own.
pub fn signal(pid: u32, signal: i32) {
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::kill(pid as i32, signal) }).unwrap();
}

/// Whether a signal has stopped the process.
pub(crate) fn is_stopped(pid: u32) -> bool {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let mut statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
    statuses.all(|status| field(&status, "Name").starts_with("iou-") || field(&status, "State").starts_with('T'))
}

fn check(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn cpu_list(status: &str) -> Vec<usize> {
    let ranges = field(status, "Cpus_allowed_list").split(',').map(|item| item.split_once('-').unwrap_or((item, item)));
    ranges.flat_map(|(first, last)| first.parse().unwrap()..=last.parse().unwrap()).collect()
}

fn field<'a>(text: &'a str, name: &str) -> &'a str {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
}

/// Runs a command whose standard input is a terminal, on which `typed` is waiting.
pub fn run_on_terminal(command: &mut Command, typed: &str) -> std::process::Output {
    use std::io::Write;
    let (mut master, mut slave, none) = (0, 0, std::ptr::null_mut::<u8>());
    // SAFETY: the first two pointers are to live integers, and each of the others may be null.
    assert_eq!(unsafe { libc::openpty(&mut master, &mut slave, none.cast(), none.cast(), none.cast()) }, 0);
    // SAFETY: the call has just opened both descriptors, and nothing else owns them.
    let [mut master, slave] = [master, slave].map(|descriptor| unsafe { fs::File::from_raw_fd(descriptor) });
    master.write_all(typed.as_bytes()).unwrap();
    command.stdin(slave).output().unwrap()
}
