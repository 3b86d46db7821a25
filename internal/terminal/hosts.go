package terminal

import (
	"iter"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"

	"github.com/metagate/metagate/internal/metadata"
	"github.com/metagate/metagate/internal/terminal/shell"
)

// resolve returns the usual spelling and the addresses of the endpoint that a host means, if any.
func resolve(catalogue *metadata.Catalogue, host string) (string, []netip.Addr) {
	if strings.Contains(host, ":") {
		host, _, _ = strings.Cut(host, "%") // the zone
	}
	host = strings.TrimSuffix(fold(host), ".")
	if name, known := catalogue.Lookup(host); known {
		return name.Name, name.Addresses
	}
	for _, spelling := range embedded(host) {
		if address, ok := parseAddress(spelling); ok && slices.Contains(catalogue.Addresses(), address) {
			return address.String(), []netip.Addr{address}
		}
	}
	return "", nil
}

func parseAddress(text string) (netip.Addr, bool) {
	if text == "" || !isDigit(text[0]) && !strings.Contains(text, ":") {
		return netip.Addr{}, false
	}
	if address, ok := metadata.ParseAddress(text); ok || strings.Count(text, ".") != 3 {
		return address, ok
	}
	// Where leading zeros cannot mean octal, as in 0169.254.169.254, lenient parsers read decimal.
	parts := strings.Split(text, ".")
	for i, part := range parts {
		parts[i] = strings.TrimLeft(part[:max(0, len(part)-1)], "0") + part[max(0, len(part)-1):]
	}
	return metadata.ParseAddress(strings.Join(parts, "."))
}

// embedded lists the texts that may be a host's address: the host itself or, under a public
// wildcard domain, the address that its labels spell.
func embedded(host string) []string {
	for _, domain := range []string{".nip.io", ".sslip.io", ".xip.io"} {
		labels, found := strings.CutSuffix(host, domain)
		if !found {
			continue
		}
		parts := strings.Split(strings.ReplaceAll(labels, "-", "."), ".")
		return []string{
			strings.Join(parts[max(0, len(parts)-4):], "."),
			"0x" + parts[len(parts)-1],
			strings.ReplaceAll(labels[strings.LastIndexByte(labels, '.')+1:], "-", ":"),
		}
	}
	return []string{host}
}

// fold does to text what URL parsers do to a host: it decodes %XX, drops tabs, line breaks and
// invisible characters, and maps look-alikes such as ① and 。 to lower-case ASCII.
func fold(text string) string {
	if strings.Contains(text, "%") {
		text = percentDecoded(text)
	}
	if isFolded(text) {
		return text
	}
	return strings.Map(func(c rune) rune {
		switch {
		case c == '\t' || c == '\n' || c == '\r':
			return -1
		case c == '。':
			return '.'
		case c > unicode.MaxASCII && (c == '\u034f' || unicode.In(c, unicode.Cf, unicode.Variation_Selector)):
			return -1
		}
		return unicode.ToLower(c)
	}, norm.NFKC.String(text))
}

func isFolded(text string) bool {
	for i := range len(text) {
		if c := text[i]; c < ' ' || c > unicode.MaxASCII || 'A' <= c && c <= 'Z' {
			return false
		}
	}
	return true
}

// percentDecoded differs from url.PathUnescape in that a stray % does not end it.
func percentDecoded(text string) string {
	decoded := make([]byte, 0, len(text))
	for i := 0; i < len(text); i++ {
		c := text[i]
		if c == '%' && i+2 < len(text) {
			if n, err := strconv.ParseUint(text[i+1:i+3], 16, 8); err == nil {
				c, i = byte(n), i+2
			}
		}
		decoded = append(decoded, c)
	}
	return string(decoded)
}

// location is a URL as lenient clients read it. Any part may be missing.
type location struct {
	scheme, host, port string
	target             string // the path and query
}

func splitURL(text string) (l location) {
	text = strings.TrimSpace(text)
	if scheme, rest, found := strings.Cut(text, ":"); found && isNetworkScheme(strings.ToLower(scheme)) {
		l.scheme, text = strings.ToLower(scheme), strings.TrimLeft(rest, `/\`)
	}
	text, _, _ = strings.Cut(text, "#")
	if end := strings.IndexAny(text, "/?"); end >= 0 {
		text, l.target = text[:end], text[end:]
	}
	text = text[strings.LastIndexByte(text, '@')+1:]
	switch {
	case strings.HasPrefix(text, "["):
		l.host, l.port, _ = strings.Cut(text[1:], "]")
		l.port = strings.TrimPrefix(l.port, ":")
	case strings.Count(text, ":") > 1:
		l.host = text
	default:
		l.host, l.port, _ = strings.Cut(text, ":")
	}
	return l
}

// isNetworkScheme leaves out the likes of s3://metadata, where the name is no host.
func isNetworkScheme(scheme string) bool {
	switch scheme {
	case "http", "https", "ws", "wss", "ftp", "ftps", "sftp", "tftp", "gopher", "gophers", "dict", "telnet",
		"ldap", "rtsp", "smtp", "imap", "pop3", "tcp", "tcp4", "tcp6", "udp", "ssh", "git",
		"socks4", "socks4a", "socks5", "socks5h":
		return true
	}
	return false
}

// urlEnd is what ends a URL within prose or program text.
const urlEnd = " \t\r\n\"'`<>()|;,"

// urlsIn yields each URL within text, up to the end of its authority, with the text that follows.
func urlsIn(text string) iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for at := 0; ; {
			colon := strings.IndexByte(text[at:], ':')
			if colon < 0 {
				return
			}
			colon += at
			start := colon
			for start > at && (isDigit(text[start-1]) || 'a' <= text[start-1]|' ' && text[start-1]|' ' <= 'z') {
				start--
			}
			at = colon + 1
			rest := strings.TrimLeft(text[at:], `/\`)
			slashes := len(text) - at - len(rest)
			if !isNetworkScheme(strings.ToLower(text[start:colon])) || slashes == 0 && (rest == "" || !isDigit(rest[0])) {
				continue
			}
			at += slashes + len(upTo(rest, urlEnd+`/\?#`))
			if !yield(text[start:at], text[at:]) {
				return
			}
		}
	}
}

// hostsIn yields what stands as a host within lower-case text: in a URL, in bash's /dev/tcp, or in
// a call that opens a connection.
func hostsIn(text string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for url := range urlsIn(text) {
			if !yield(splitURL(url).host) {
				return
			}
		}
		if len(text) < len("/dev/tcp/a") {
			return
		}
		for _, lead := range []string{"/dev/tcp/", "/dev/udp/", "connect((", "connection((", "httpconnection(", "gethostbyname(", "getaddrinfo("} {
			_, rest, found := strings.Cut(text, lead)
			for found {
				var argument string
				argument, rest, found = strings.Cut(rest, lead)
				quoted := strings.TrimLeft(argument, ` "'\`)
				// An unquoted word in a call is a variable.
				if (lead[0] == '/' || quoted != strings.TrimLeft(argument, " ")) && !yield(splitURL(upTo(quoted, urlEnd+`\`)).host) {
					return
				}
			}
		}
	}
}

func upTo(text, ends string) string {
	if end := strings.IndexAny(text, ends); end >= 0 {
		return text[:end]
	}
	return text
}

// isOpen reports whether text has a part that is only filled in later, by the shell or by a program.
func isOpen(text string) bool { return strings.ContainsAny(text, shell.Unknown+"{$") }
