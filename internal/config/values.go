package config

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/metagate/metagate/internal/gate"
)

// Mode says which classes ask. The zero value is the strictest.
type Mode uint8

// The modes.
const (
	Manual Mode = iota
	Smart
	Off
)

var modeNames = []string{"manual", "smart", "off"}

func (m Mode) String() string { return modeNames[m] }

// MarshalText returns the mode's name.
func (m Mode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText reads a mode. YAML 1.1 tools rewrite a bare `off` as `false`.
func (m *Mode) UnmarshalText(text []byte) error {
	if strings.EqualFold(string(text), "false") {
		text = []byte("off")
	}
	return gate.ParseName(m, modeNames, text)
}

// CronMode is what unattended agents get. The zero value denies.
type CronMode uint8

// The cron modes.
const (
	CronDeny CronMode = iota
	CronApprove
)

var cronNames = []string{"deny", "approve"}

func (m CronMode) String() string { return cronNames[m] }

// MarshalText returns the cron mode's name.
func (m CronMode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText reads a cron mode. It takes Hermes's `allow` and `yes` for approve, but not its
// `off`, which reads as the opposite of what it does.
func (m *CronMode) UnmarshalText(text []byte) error {
	if word := strings.ToLower(string(text)); word == "allow" || word == "yes" {
		text = []byte("approve")
	}
	return gate.ParseName(m, cronNames, text)
}

// HostMode is what happens to processes that are no agent.
type HostMode uint8

// The host modes.
const (
	HostIgnore HostMode = iota
	HostObserve
	HostGate
)

var hostNames = []string{"ignore", "observe", "gate"}

func (m HostMode) String() string { return hostNames[m] }

// MarshalText returns the host mode's name.
func (m HostMode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText reads a host mode.
func (m *HostMode) UnmarshalText(text []byte) error { return gate.ParseName(m, hostNames, text) }

// Duration is written as seconds (300), with units (5m) or in days (30d).
type Duration time.Duration

func (d Duration) String() string { return time.Duration(d).String() }

// MarshalText returns the duration with units.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText reads a duration that is not negative.
func (d *Duration) UnmarshalText(text []byte) error {
	number, unit := strings.TrimSpace(string(text)), time.Second
	if days, ok := strings.CutSuffix(number, "d"); ok {
		number, unit = days, 24*time.Hour
	}
	value, err := time.ParseDuration(string(text))
	if n, parseErr := strconv.ParseFloat(number, 64); parseErr == nil && math.Abs(n) < float64(math.MaxInt64/unit) {
		value, err = time.Duration(n*float64(unit)), nil
	}
	if err != nil || value < 0 {
		return fmt.Errorf("%q is not a duration such as 300, 90s, 15m, 2h or 30d", text)
	}
	*d = Duration(value)
	return nil
}

// Set lets a Duration be a command-line flag.
func (d *Duration) Set(text string) error { return d.UnmarshalText([]byte(text)) }

// Type names the flag's value in help texts.
func (*Duration) Type() string { return "duration" }

// Size is a number of bytes, written as 1048576, 500MB or 1GiB.
type Size int64

// MarshalText returns the size with a unit.
func (s Size) MarshalText() ([]byte, error) { return []byte(humanize.IBytes(uint64(s))), nil }

// UnmarshalText reads a size.
func (s *Size) UnmarshalText(text []byte) error {
	n, err := humanize.ParseBytes(string(text))
	if err != nil || n > math.MaxInt64 {
		return fmt.Errorf("%q is not a size such as 500MB or 1GiB", text)
	}
	*s = Size(n)
	return nil
}
