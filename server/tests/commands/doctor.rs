//! `tickspool doctor`, on this host and on made-up ones.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Process, folder};

const CPU: &str = "sys/devices/system/cpu";
const CLOCK: &str = "sys/devices/system/clocksource/clocksource0";
const DRIVE: &str = "sys/devices/pci0/nvme0/nvme0n1";

/// Eight CPUs: 0-3 on one node and 4-7 on another, where the drive is. Only 6 and 7 share a core.
struct Host {
    root: TempDir,
    device: String,
}

impl Host {
    /// One that is tuned for shards on CPUs 4 and 5.
    fn tuned() -> Self {
        let root = folder();
        let device = root.path().metadata().unwrap().dev();
        let host = Self { root, device: format!("{}:{}", libc::major(device), libc::minor(device)) };
        host.set("proc/sys/kernel/osrelease", "6.12.0-55.el10.x86_64");
        host.set("proc/self/status", "Name:\ttickspool\nCpus_allowed:\tff\nCpus_allowed_list:\t0-7");
        host.set_limits("8388608", "524288");
        host.set_mount_options("rw");
        host.set(
            "proc/interrupts",
            "  CPU0 CPU1\n 9: 0 0 IO-APIC acpi\n 41: 7 90 PCI-MSIX eth0-rx\nLOC: 5 5 Local timer",
        );
        host.set("proc/irq/9/smp_affinity_list", "0-7");
        host.set("proc/irq/41/smp_affinity_list", "0-7");
        host.set("proc/irq/41/effective_affinity_list", "1");
        host.set(format!("{CLOCK}/current_clocksource"), "tsc");
        host.set(format!("{CLOCK}/available_clocksource"), "tsc hpet ");
        host.set(format!("{CPU}/online"), "0-7");
        host.set(format!("{CPU}/isolated"), "4-5");
        for cpu in 0..8 {
            let core = if cpu < 6 { cpu.to_string() } else { "6-7".to_owned() };
            host.set(format!("{CPU}/cpu{cpu}/topology/thread_siblings_list"), &core);
            host.set(format!("{CPU}/cpu{cpu}/cpufreq/scaling_governor"), "performance");
            for (state, values) in [["C1", "2", "0"], ["C6", "170", "1"]].into_iter().enumerate() {
                for (file, value) in ["name", "latency", "disable"].into_iter().zip(values) {
                    host.set(format!("{CPU}/cpu{cpu}/cpuidle/state{state}/{file}"), value);
                }
            }
        }
        host.set("sys/devices/system/node/node0/cpulist", "0-3");
        host.set("sys/devices/system/node/node1/cpulist", "4-7");
        host.set("sys/devices/pci0/numa_node", "1");
        host.set(format!("{DRIVE}/queue/write_cache"), "write through");
        host.set(format!("{DRIVE}/nvme0n1p1/partition"), "1");
        let links = host.root.path().join("sys/dev/block");
        fs::create_dir_all(&links).unwrap();
        symlink(format!("../../../{DRIVE}/nvme0n1p1"), links.join(&host.device)).unwrap();
        host
    }

    fn set(&self, path: impl AsRef<str>, text: &str) {
        let path = self.root.path().join(path.as_ref());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn set_limits(&self, memlock: &str, files: &str) {
        let text = format!("Max open files  1024  {files}  files\nMax locked memory  {memlock}  unlimited  bytes");
        self.set("proc/self/limits", &text);
    }

    fn set_mount_options(&self, options: &str) {
        self.set(
            "proc/self/mountinfo",
            &format!("3 1 {} / / rw shared:1 - ext4 /dev/nvme0n1p1 {options}", self.device),
        );
    }

    fn examine(&self, flags: &[&str]) -> Findings {
        let root = self.root.path().to_str().unwrap();
        Findings::of(&[&["--root", root, "--data-dir", &format!("{root}/data")], flags].concat())
    }
}

struct Findings(Vec<Value>);

impl Findings {
    fn of(flags: &[&str]) -> Self {
        let ended = Process::start(&[&["doctor", "--json"], flags].concat()).end();
        let report: Value = serde_json::from_str(&ended.output).unwrap_or_else(|_| panic!("{ended:?}"));
        let findings = report["findings"].as_array().unwrap().clone();
        let can_start = findings.iter().all(|it| it["status"] != "fail");
        assert_eq!((ended.code, report["can_start"].as_bool()), (Some(i32::from(!can_start)), Some(can_start)));
        assert!(findings.iter().all(|it| it["fix"].is_string() == (it["status"] == "warn" || it["status"] == "fail")));
        Self(findings)
    }

    /// `expected` is the check, its status, and words that it uses.
    #[track_caller]
    fn assert(&self, expected: &[&str]) -> &Self {
        let finding = self.0.iter().find(|it| it["check"] == expected[0]).expect(expected[0]);
        let has_words = expected[2..].iter().all(|words| finding.to_string().contains(words));
        assert!(finding["status"] == expected[1] && has_words, "{finding} should be {expected:?}");
        self
    }
}

#[test]
fn a_tuned_host_passes_every_check_that_does_not_time_the_real_disk() {
    let findings = Host::tuned().examine(&["--cores", "4-5"]);
    assert_eq!(findings.0.len(), 15);
    for finding in findings.0.iter().filter(|it| it["check"] != "sync_time") {
        assert_eq!(finding["status"], "ok", "{finding}");
    }
}

#[test]
fn each_flaw_of_an_untuned_host_comes_with_its_fix() {
    let host = Host::tuned();
    host.set_limits("unlimited", "4096");
    host.set(format!("{CPU}/isolated"), "");
    host.set(format!("{CPU}/cpu7/cpufreq/scaling_governor"), "powersave");
    host.set(format!("{CPU}/cpu6/cpuidle/state1/disable"), "0");
    host.set(format!("{CLOCK}/current_clocksource"), "hpet");
    host.set(format!("{DRIVE}/queue/write_cache"), "write back");
    host.set("proc/irq/41/effective_affinity_list", "6");
    host.examine(&["--cores", "3,6-7"])
        .assert(&["memlock", "ok", "unlimited"])
        .assert(&["open_files", "warn", "4096", "LimitNOFILE"])
        .assert(&["write_cache", "warn", "safe", "power-loss protection"])
        .assert(&["isolation", "warn", "isolcpus=managed_irq,domain,3,6-7"])
        .assert(&["smt", "warn", "CPUs 6-7", "--cores 3,6"])
        .assert(&["governor", "warn", "powersave", "cpupower -c 7 "])
        .assert(&["c_states", "warn", "C6", "170 µs", "idle-set"])
        .assert(&["irq_affinity", "warn", "IRQ 41 (eth0-rx)\"", "echo 0-2,4-5 > /proc/irq/41/"])
        .assert(&["numa", "warn", "nodes 0 and 1", "node 1, which has CPUs 4-7"])
        .assert(&["clock_source", "warn", "hpet", "echo tsc"]);
}

#[test]
fn subtler_flaws_are_found_too() {
    let host = Host::tuned();
    host.set(format!("{DRIVE}/queue/write_cache"), "write back");
    host.set_mount_options("rw,nobarrier");
    host.set("proc/sys/kernel/numa_balancing", "1");
    host.set(format!("{CPU}/cpu6/cpuidle/state1/disable"), "0");
    host.set(format!("{CPU}/cpu6/power/pm_qos_resume_latency_us"), "5");
    host.examine(&["--cores", "6"])
        .assert(&["write_cache", "warn", "loses ACKed messages", "nobarrier"])
        .assert(&["isolation", "warn", "the isolated CPUs 4-5"])
        .assert(&["smt", "warn", "other work on CPU 7"])
        .assert(&["c_states", "ok", "C1"])
        .assert(&["numa", "warn", "numa_balancing=0"]);
    host.examine(&["--cores", "2", "--poll"]).assert(&["c_states", "ok", "poll"]).assert(&[
        "numa",
        "warn",
        "the drive is on node 1",
    ]);
}

#[test]
fn what_would_stop_the_broker_fails_the_command() {
    let host = Host::tuned();
    host.set("proc/sys/kernel/osrelease", "4.18.0-553.el8_10.x86_64");
    host.set_limits("65536", "524288");
    host.set("proc/self/status", "Cpus_allowed_list:\t0-3");
    let (memory, file) = (tempfile::tempdir_in("/dev/shm").unwrap(), host.root.path().join("proc/interrupts"));
    host.examine(&["--cores", "4-5"])
        .assert(&["kernel", "fail", "5.8"])
        .assert(&["memlock", "fail", "64 KiB", "ulimit -l"])
        .assert(&["cpu_set", "fail", "taskset -c 0-5"]);
    Findings::of(&["--data-dir", memory.path().to_str().unwrap()]).assert(&["o_direct", "fail", "tmpfs"]);
    Findings::of(&["--data-dir", file.to_str().unwrap()]).assert(&["o_direct", "fail", "not a directory"]);
}

#[test]
fn a_host_that_says_nothing_is_not_held_to_be_faulty() {
    let empty = Host { root: folder(), device: String::new() };
    let findings = empty.examine(&[]);
    for check in ["kernel", "memlock", "write_cache", "cpu_set", "smt", "governor", "irq_affinity", "clock_source"] {
        findings.assert(&[check, "unknown"]);
    }
}

#[test]
fn this_host_can_run_the_broker_and_is_left_as_it_was() {
    let folder = folder();
    let modified = || folder.path().metadata().unwrap().modified().unwrap();
    let before = modified();
    let text = Process::start_with(&["doctor"], |command| _ = command.current_dir(folder.path())).end().success();
    assert!(text.contains("a synced 4 KiB write takes") && text.contains("The broker can run here"), "{text}");
    assert!(!text.contains('\u{1b}'), "colours are for terminals");
    assert_eq!((folder.path().read_dir().unwrap().count(), modified()), (0, before));
}

#[test]
fn a_budget_that_the_limit_on_open_files_cannot_hold_fails() {
    let folder = folder();
    let ended =
        Process::start(&["doctor", "--journal-bytes", "900PiB", "--data-dir", folder.path().to_str().unwrap()]).end();
    ended.assert_failure("open_files");
    assert!(ended.output.contains("LimitNOFILE"), "{ended:?}");
}
