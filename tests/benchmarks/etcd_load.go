// Command etcd_load puts keys through etcd's own Go client, and prints the rate and the latencies as JSON.
//
// It makes one client for each URL that it is given. Each writer goes round keys of its own, and sends each put to the
// next member in turn. Afterwards, every member must hold what was last put in every key.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"math/rand"
	"os"
	"sort"
	"sync"
	"time"

	"go.etcd.io/etcd/clientv3"
	"go.etcd.io/etcd/pkg/transport"
)

const (
	keysOfAWriter = 32
	timeout       = time.Minute
)

var (
	writerCount = flag.Int("writers", 256, "how many puts are in flight at once")
	valueBytes  = flag.Int("bytes", 256, "the size of each value")
	duration    = flag.Duration("duration", 5*time.Second, "how long to measure")
	warmUp      = flag.Duration("warm-up", 300*time.Millisecond, "how long to write before measuring")
	caFile      = flag.String("cacert", "", "the CA that verifies https:// members")
	certFile    = flag.String("cert", "", "the client's certificate")
	keyFile     = flag.String("key", "", "the client's private key")
)

type report struct {
	PutsPerSecond    float64   `json:"puts_per_second"`
	MedianMs         float64   `json:"median_ms"`
	P99Ms            float64   `json:"p99_ms"`
	MedianMsByMember []float64 `json:"median_ms_by_member"`
}

type writer struct {
	prefix    string
	turn      int
	random    *rand.Rand
	written   map[string][]byte
	latencies [][]time.Duration // For each member, those of the last call of `write`.
}

func main() {
	log.SetFlags(0)
	flag.Parse()
	if flag.NArg() == 0 {
		log.Fatal("usage: etcd_load [options] URL...")
	}
	ctx, cancel := context.WithTimeout(context.Background(), *warmUp+*duration+timeout)
	defer cancel()
	members := connect(flag.Args())

	prefix := fmt.Sprintf("%x/", time.Now().UnixNano())
	writers := make([]*writer, *writerCount)
	for number := range writers {
		writers[number] = &writer{
			prefix:  fmt.Sprintf("%s%d/", prefix, number),
			turn:    number,
			random:  rand.New(rand.NewSource(int64(number))),
			written: map[string][]byte{},
		}
	}
	writeAtOnce(ctx, writers, members, *warmUp)
	elapsed := writeAtOnce(ctx, writers, members, *duration)
	for _, member := range members {
		verify(ctx, member, prefix, writers)
	}
	check(json.NewEncoder(os.Stdout).Encode(summarize(writers, len(members), elapsed)))
}

func connect(urls []string) (members []*clientv3.Client) {
	for _, url := range urls {
		config := clientv3.Config{Endpoints: []string{url}, DialTimeout: timeout}
		var err error
		if *caFile != "" {
			config.TLS, err = transport.TLSInfo{TrustedCAFile: *caFile, CertFile: *certFile, KeyFile: *keyFile}.ClientConfig()
			check(err)
		}
		member, err := clientv3.New(config)
		check(err)
		members = append(members, member)
	}
	return members
}

// writeAtOnce runs every writer for the given time, and returns how long it took until the last put was answered.
func writeAtOnce(ctx context.Context, writers []*writer, members []*clientv3.Client, period time.Duration) time.Duration {
	var running sync.WaitGroup
	began := time.Now()
	for _, each := range writers {
		running.Add(1)
		go func(w *writer) {
			defer running.Done()
			w.write(ctx, members, began.Add(period))
		}(each)
	}
	running.Wait()
	return time.Since(began)
}

// write puts until the deadline, and at least once through each member.
func (w *writer) write(ctx context.Context, members []*clientv3.Client, deadline time.Time) {
	w.latencies = make([][]time.Duration, len(members))
	for first := w.turn; w.turn < first+len(members) || time.Now().Before(deadline); w.turn++ {
		member, key := w.turn%len(members), fmt.Sprint(w.prefix, w.turn%keysOfAWriter)
		value := make([]byte, *valueBytes)
		w.random.Read(value)
		began := time.Now()
		_, err := members[member].Put(ctx, key, string(value))
		check(err)
		w.latencies[member] = append(w.latencies[member], time.Since(began))
		w.written[key] = value
	}
}

func verify(ctx context.Context, member *clientv3.Client, prefix string, writers []*writer) {
	found, err := member.Get(ctx, prefix, clientv3.WithPrefix())
	check(err)
	stored := map[string][]byte{}
	for _, entry := range found.Kvs {
		stored[string(entry.Key)] = entry.Value
	}
	for _, w := range writers {
		for key, value := range w.written {
			if !bytes.Equal(stored[key], value) {
				log.Fatalf("%s has not kept what was written to %s", member.Endpoints()[0], key)
			}
		}
	}
}

func summarize(writers []*writer, members int, elapsed time.Duration) (result report) {
	var all []time.Duration
	for member := 0; member < members; member++ {
		var through []time.Duration
		for _, w := range writers {
			through = append(through, w.latencies[member]...)
		}
		result.MedianMsByMember = append(result.MedianMsByMember, quantileMs(through, 0.5))
		all = append(all, through...)
	}
	result.PutsPerSecond = float64(len(all)) / elapsed.Seconds()
	result.MedianMs, result.P99Ms = quantileMs(all, 0.5), quantileMs(all, 0.99)
	return result
}

func quantileMs(samples []time.Duration, fraction float64) float64 {
	sort.Slice(samples, func(i, j int) bool { return samples[i] < samples[j] })
	return float64(samples[int(fraction*float64(len(samples)))]) / float64(time.Millisecond)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
