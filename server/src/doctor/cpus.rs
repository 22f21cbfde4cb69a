//! Checks of the CPUs that the shards would run on: what else runs there, and how deeply they sleep.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::host::{Cpus, Host, join, list, name, parse_cpus};
use super::report::{Check, Finding};

const CPU_FOLDER: &str = "sys/devices/system/cpu";
const NODE_FOLDER: &str = "sys/devices/system/node";
/// An idle state that takes longer to leave costs about as much as a message's whole trip.
const WAKE_MICROS_MAX: u64 = 10;
const INTERRUPTS_NAMED: usize = 3;
const LEAVE_ONE: &str = "leave at least one CPU out of --cores, for the kernel and everything else";

pub(super) struct Shards<'a> {
    host: &'a Host,
    cpus: Cpus,
    /// The CPUs that are online and have no shard.
    others: Cpus,
    isolated: Cpus,
}

impl<'a> Shards<'a> {
    pub(super) fn on(host: &'a Host, cpus: Cpus) -> Self {
        let others = &host.cpus(format!("{CPU_FOLDER}/online")) - &cpus;
        let isolated = &host.cpus(format!("{CPU_FOLDER}/isolated")) | &host.cpus("sys/fs/cgroup/cpuset.cpus.isolated");
        Self { host, cpus, others, isolated }
    }

    pub(super) fn permission(&self) -> Finding {
        let check = Check("cpu_set");
        let Some(allowed) = self.host.field("proc/self/status", "Cpus_allowed_list:").as_deref().map(parse_cpus) else {
            return check.unknown("the kernel does not list the CPUs that this process may use");
        };
        let refused = &self.cpus - &allowed;
        if refused.is_empty() {
            return check.ok(format!("shards run on {}, of {} allowed", name(&self.cpus), list(&allowed)));
        }
        let wider = list(&(&allowed | &self.cpus));
        let fix = if refused.is_subset(&self.host.cpus(format!("{CPU_FOLDER}/online"))) {
            // A process does not inherit isolated CPUs, so this is the usual way to get here.
            format!("start it with `taskset -c {wider}`, or set CPUAffinity={wider} in the unit")
        } else {
            format!("give --cores from {}", list(&allowed))
        };
        check.fail(format!("this process may not run on {}", name(&refused)), fix)
    }

    pub(super) fn isolation(&self) -> Finding {
        let check = Check("isolation");
        let (shared, all) = (&self.cpus - &self.isolated, list(&self.cpus));
        if shared.is_empty() {
            return check.ok(format!("the scheduler keeps other work off {}", name(&self.cpus)));
        }
        let spare = &self.isolated - &self.cpus;
        let fix = if spare.len() >= shared.len() {
            format!("give --cores from the isolated {}", name(&self.isolated))
        } else if self.others.is_empty() {
            format!("{LEAVE_ONE}, and name the shards' in the kernel's isolcpus=")
        } else {
            format!("boot with `isolcpus=managed_irq,domain,{all} nohz_full={all}`")
        };
        check.warn(format!("other work may be scheduled on {}", name(&shared)), fix)
    }

    pub(super) fn siblings(&self) -> Finding {
        let check = Check("smt");
        let core_of = |cpu: &usize| self.host.cpus(format!("{CPU_FOLDER}/cpu{cpu}/topology/thread_siblings_list"));
        let cores: BTreeSet<Cpus> = self.cpus.iter().map(core_of).collect();
        let busy = &(&cores.iter().flatten().copied().collect::<Cpus>() - &self.cpus) - &self.isolated;
        if let Some(pair) = cores.iter().map(|core| core & &self.cpus).find(|shards| shards.len() > 1) {
            let one_each = cores.iter().filter_map(|core| core.intersection(&self.cpus).next()).copied().collect();
            let fix = format!("give one CPU of each core, such as --cores {}", list(&one_each));
            check.warn(format!("{} are threads of one core, so their shards slow each other", name(&pair)), fix)
        } else if !busy.is_empty() {
            let fix = format!("isolate {} too and leave it idle, or boot with `nosmt`", list(&busy));
            check.warn(format!("other work on {} shares a core with a shard", name(&busy)), fix)
        } else if cores.iter().any(Cpus::is_empty) {
            check.unknown("the kernel does not say which CPUs share a core")
        } else {
            check.ok("each shard has a core to itself")
        }
    }

    pub(super) fn governor(&self) -> Finding {
        let check = Check("governor");
        let read = |&cpu| Some((cpu, self.host.text(format!("{CPU_FOLDER}/cpu{cpu}/cpufreq/scaling_governor"))?));
        let governors = Vec::from_iter(self.cpus.iter().filter_map(read));
        let (slow, names): (Cpus, BTreeSet<_>) = governors.iter().filter(|it| it.1 != "performance").cloned().unzip();
        if governors.is_empty() {
            check.unknown("this kernel does not set the CPUs' frequency; the firmware or a hypervisor may")
        } else if slow.is_empty() {
            check.ok("performance")
        } else {
            check.warn(
                format!("{} slows {} down between bursts", join(names, " or "), name(&slow)),
                format!("run `cpupower -c {} frequency-set -g performance`", list(&slow)),
            )
        }
    }

    pub(super) fn idle_states(&self, polls: bool) -> Finding {
        let check = Check("c_states");
        if polls {
            return check.ok("shards that poll never sleep");
        }
        match self.cpus.iter().flat_map(|&cpu| self.usable_idle_states(cpu)).max() {
            None => check.unknown("this kernel has no idle driver; the firmware or a hypervisor decides"),
            Some((micros, state)) if micros <= WAKE_MICROS_MAX => {
                check.ok(format!("the deepest sleep is {state}, which takes {micros} µs to leave"))
            }
            Some((micros, state)) => check.warn(
                format!("a waiting shard's CPU may sink to {state}, which takes {micros} µs to leave"),
                format!("run `cpupower -c {} idle-set -D {}`, or give --poll", list(&self.cpus), WAKE_MICROS_MAX + 1),
            ),
        }
    }

    pub(super) fn interrupts(&self) -> Finding {
        let check = Check("irq_affinity");
        let Some(table) = self.host.text("proc/interrupts").filter(|table| !table.is_empty()) else {
            return check.unknown("the kernel does not list its interrupts");
        };
        let mut lines = table.lines();
        let column_count = lines.next().unwrap_or_default().split_whitespace().count();
        let mut on_shards = Vec::from_iter(lines.filter_map(|line| Interrupt::parse(line, column_count)));
        on_shards.retain(|it| it.count > 0 && !self.targets(it.number).is_disjoint(&self.cpus));
        on_shards.sort_by_key(|it| Reverse(it.count));
        let Some(busiest) = on_shards.first() else {
            return check.ok(format!("no device interrupts {}", name(&self.cpus)));
        };
        let named = on_shards.iter().take(INTERRUPTS_NAMED).map(|it| format!("{} ({})", it.number, it.device));
        let more = on_shards.len().saturating_sub(INTERRUPTS_NAMED);
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        let others = list(&(&self.others - &self.isolated));
        let fix = match others.is_empty() {
            true => LEAVE_ONE.to_owned(),
            false => format!(
                "run `echo {others} > /proc/irq/{}/smp_affinity_list` and so on, or boot with `irqaffinity={others}`. \
                 Give irqbalance IRQBALANCE_BANNED_CPULIST={}. A drive's own queues obey only isolcpus=managed_irq",
                busiest.number,
                list(&self.cpus)
            ),
        };
        check.warn(format!("shards are interrupted by IRQ {}{more}", join(named, ", ")), fix)
    }

    pub(super) fn numa(&self, disk_nodes: &BTreeSet<usize>) -> Finding {
        let check = Check("numa");
        let cpus_of = |node: &usize| self.host.cpus(format!("{NODE_FOLDER}/node{node}/cpulist"));
        let nodes = self.host.numbered(NODE_FOLDER, "node");
        let used = BTreeSet::from_iter(nodes.iter().copied().filter(|node| !cpus_of(node).is_disjoint(&self.cpus)));
        let Some(best) = disk_nodes.first().or(used.first()).filter(|_| nodes.len() > 1) else {
            return check.ok("all memory is equally near");
        };
        let fix = format!("give --cores from node {best}, which has {}", name(&cpus_of(best)));
        if used.len() > 1 {
            check.warn(format!("the shards are spread over nodes {}", join(&used, " and ")), fix)
        } else if !disk_nodes.is_empty() && disk_nodes.is_disjoint(&used) {
            check.warn(format!("the shards are on node {}, and the drive is on node {best}", join(&used, "")), fix)
        } else if self.host.text("proc/sys/kernel/numa_balancing").is_some_and(|mode| mode != "0") {
            let found = "automatic balancing unmaps the shards' pages now and then, to see who uses them";
            check.warn(found, "run `sysctl kernel.numa_balancing=0`")
        } else {
            check.ok(format!("the shards are all on node {}", join(&used, "")))
        }
    }

    /// A CPU's idle states, each as the time in µs to leave it and its name.
    fn usable_idle_states(&self, cpu: usize) -> impl Iterator<Item = (u64, String)> {
        let folder = format!("{CPU_FOLDER}/cpu{cpu}");
        // Here 0 stands for no limit, and "n/a" for a limit of 0.
        let micros_max = match self.host.text(format!("{folder}/power/pm_qos_resume_latency_us")).as_deref() {
            Some("n/a") => 0,
            limit => limit.and_then(|it| it.parse().ok()).filter(|&micros| micros > 0).unwrap_or(u64::MAX),
        };
        self.host.numbered(format!("{folder}/cpuidle"), "state").into_iter().filter_map(move |state| {
            let read = |file| self.host.text(format!("{folder}/cpuidle/state{state}/{file}"));
            let micros = read("latency")?.parse().ok()?;
            (read("disable")? == "0" && micros <= micros_max).then_some((micros, read("name")?))
        })
    }

    /// Of the CPUs that an interrupt may go to, the kernel picks some, and says which if it can.
    fn targets(&self, interrupt: u32) -> Cpus {
        let read = |kind| self.host.cpus(format!("proc/irq/{interrupt}/{kind}_affinity_list"));
        ["effective", "smp"].into_iter().map(read).find(|cpus| !cpus.is_empty()).unwrap_or_default()
    }
}

/// A device's line in `/proc/interrupts`.
struct Interrupt<'a> {
    number: u32,
    count: u64,
    device: &'a str,
}

impl<'a> Interrupt<'a> {
    fn parse(line: &'a str, column_count: usize) -> Option<Self> {
        let mut words = line.split_whitespace();
        let number = words.next()?.strip_suffix(':')?.parse().ok()?;
        let count = words.by_ref().take(column_count).filter_map(|word| word.parse::<u64>().ok()).sum();
        Some(Self { number, count, device: words.last()? })
    }
}
