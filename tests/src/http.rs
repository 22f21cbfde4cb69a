//! A broker's HTTP listener, as a scraper sees it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::Broker;

/// The text of `/metrics`.
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the series that start with `prefix`, of which there must be one.
    #[track_caller]
    pub fn sum(&self, prefix: &str) -> f64 {
        let is_wanted = |line: &&str| {
            line.strip_prefix(prefix).is_some_and(|rest| prefix.contains('{') || rest.starts_with(['{', ' ']))
        };
        let values =
            self.0.lines().filter(is_wanted).map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("there is no {prefix} in:\n{}", self.0))
    }
}

impl Broker {
    /// Where it serves HTTP.
    pub fn http_address(&self) -> SocketAddr {
        let line = self.wait_for_log("metrics are at");
        line.split("http://").nth(1).and_then(|rest| rest.split('/').next()?.parse().ok()).unwrap()
    }

    /// The status and the body.
    pub fn get(&self, path: &str) -> (u16, String) {
        let (mut socket, mut answer) = (TcpStream::connect(self.http_address()).unwrap(), String::new());
        socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: broker\r\n\r\n").as_bytes()).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    /// Scrapes it.
    pub fn metrics(&self) -> Metrics {
        let (status, body) = self.get("/metrics");
        assert_eq!(status, 200, "{body}");
        Metrics(body)
    }
}
