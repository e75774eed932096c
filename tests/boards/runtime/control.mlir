// The VM's globals, references, buffers and control flow. Every result depends on %n.
vm.module @module {
  vm.global.i32 private mutable @word : i32
  vm.global.i64 private mutable @long : i64
  vm.global.f32 private mutable @float : f32
  vm.global.ref private mutable @held : !vm.buffer
  vm.rodata private @four dense<[1, -2, 3, -128]> : tensor<4xi8>
  vm.rodata private @two dense<[7, 9]> : tensor<2xi8>
  vm.import private optional @other.never_heard_of() -> i32

  vm.export @globals
  vm.func private @globals(%n: i32) -> (i32, i64, f32, i64) {
    vm.call @store(%n) : (i32) -> ()
    %word = vm.global.load.i32 @word : i32
    %long = vm.global.load.i64 @long : i64
    %float = vm.global.load.f32 @float : f32
    %held = vm.global.load.ref @held : !vm.buffer
    %size = vm.buffer.length %held : !vm.buffer -> i64
    vm.return %word, %long, %float, %size : i32, i64, f32, i64
  }

  vm.func private @store(%n: i32) attributes {inlining_policy = #util.inline.never} {
    %big = vm.const.i64 -5000000000
    %wide = vm.ext.i32.i64.s %n : i32 -> i64
    %long = vm.mul.i64 %wide, %big : i64
    %float = vm.cast.si32.f32 %n : i32 -> f32
    %alignment = vm.const.i32 8
    %buffer = vm.buffer.alloc %wide, %alignment : !vm.buffer
    vm.global.store.i32 %n, @word : i32
    vm.global.store.i64 %long, @long : i64
    vm.global.store.f32 %float, @float : f32
    vm.global.store.ref %buffer, @held : !vm.buffer
    vm.return
  }

  vm.export @references
  vm.func private @references(%n: i32) -> (i64, i32, i32, i32, i32) {
    %four = vm.const.ref.rodata @four : !vm.buffer
    %two = vm.const.ref.rodata @two : !vm.buffer
    %null = vm.const.ref.zero : !vm.buffer
    %chosen = vm.select.ref %n, %four, %two : !vm.buffer
    %size = vm.buffer.length %chosen : !vm.buffer -> i64
    %case = vm.switch.ref %n[%two, %four, %two] else %null : !vm.buffer
    %same = vm.cmp.eq.ref %case, %four : !vm.buffer
    %other = vm.cmp.ne.ref %case, %two : !vm.buffer
    %some = vm.cmp.nz.ref %case : !vm.buffer
    %resolved = vm.import.resolved @other.never_heard_of : i32
    vm.return %size, %same, %other, %some, %resolved : i64, i32, i32, i32, i32
  }

  vm.export @buffers
  vm.func private @buffers(%n: i32) -> (i32, i32, i32, i32, i32, i64, i64) {
    %zero = vm.const.i64.zero
    %one = vm.const.i64 1
    %two = vm.const.i64 2
    %size = vm.const.i64 24
    %alignment = vm.const.i32 8
    %pattern = vm.const.i32 -1985229329
    %word = vm.mul.i32 %n, %pattern : i32
    %long = vm.ext.i32.i64.s %word : i32 -> i64
    %buffer = vm.buffer.alloc %size, %alignment : !vm.buffer
    vm.buffer.store.i8 %word, %buffer[%one] : i32 -> !vm.buffer
    vm.buffer.store.i16 %word, %buffer[%one] : i32 -> !vm.buffer
    vm.buffer.store.i32 %word, %buffer[%one] : i32 -> !vm.buffer
    vm.buffer.store.i64 %long, %buffer[%two] : i64 -> !vm.buffer
    %0 = vm.buffer.load.i8.u %buffer[%one] : !vm.buffer -> i32
    %1 = vm.buffer.load.i8.s %buffer[%one] : !vm.buffer -> i32
    %2 = vm.buffer.load.i16.u %buffer[%one] : !vm.buffer -> i32
    %3 = vm.buffer.load.i16.s %buffer[%one] : !vm.buffer -> i32
    %4 = vm.buffer.load.i32 %buffer[%one] : !vm.buffer -> i32
    %5 = vm.buffer.load.i64 %buffer[%zero] : !vm.buffer -> i64
    %6 = vm.buffer.load.i64 %buffer[%two] : !vm.buffer -> i64
    vm.return %0, %1, %2, %3, %4, %5, %6 : i32, i32, i32, i32, i32, i64, i64
  }

  vm.export @switches
  vm.func private @switches(%n: i32) -> (i32, i64, f32, i32) {
    %a = vm.const.i32 11
    %b = vm.const.i32 22
    // Small, because IREE's runtime keeps only 32 bits of an i64 case.
    %A = vm.const.i64 1100
    %B = vm.const.i64 2200
    %x = vm.const.f32 1.5
    %y = vm.const.f32.zero
    %0 = vm.switch.i32 %n[%a, %b] else %n : i32
    %1 = vm.switch.i64 %n[%A, %B, %B] else %A : i64
    %2 = vm.switch.f32 %n[%x, %y] else %x : f32
    vm.br_table %n {
      default: ^done(%n : i32),
      0: ^done(%a : i32),
      1: ^negate(%b : i32),
      2: ^negate(%a : i32)
    }
  ^negate(%3: i32):
    %4 = vm.not.i32 %3 : i32
    vm.br ^done(%4 : i32)
  ^done(%5: i32):
    vm.return %0, %1, %2, %5 : i32, i64, f32, i32
  }

  // Each turn swaps two i64 and two references, so the order of a branch's copies matters.
  vm.export @swaps
  vm.func private @swaps(%n: i32) -> (i64, i64, i64) {
    %one = vm.const.i32 1
    %A = vm.const.i64 1100000000000
    %B = vm.const.i64 -3
    %four = vm.const.ref.rodata @four : !vm.buffer
    %two = vm.const.ref.rodata @two : !vm.buffer
    vm.br ^turn(%n, %A, %B, %four, %two : i32, i64, i64, !vm.buffer, !vm.buffer)
  ^turn(%left: i32, %a: i64, %b: i64, %p: !vm.buffer, %q: !vm.buffer):
    %next = vm.sub.i32 %left, %one : i32
    vm.cond_br %left, ^turn(%next, %b, %a, %q, %p : i32, i64, i64, !vm.buffer, !vm.buffer), ^done
  ^done:
    %size = vm.buffer.length %p : !vm.buffer -> i64
    vm.return %a, %b, %size : i64, i64, i64
  }

  vm.export @factorial
  vm.func private @factorial(%n: i32) -> i64 {
    %one = vm.const.i32 1
    %wide = vm.ext.i32.i64.u %n : i32 -> i64
    vm.cond_br %n, ^more, ^done
  ^more:
    %less = vm.sub.i32 %n, %one : i32
    %rest = vm.call @factorial(%less) : (i32) -> i64
    %product = vm.mul.i64 %wide, %rest : i64
    vm.return %product : i64
  ^done:
    %unit = vm.const.i64 1
    vm.return %unit : i64
  }

  vm.export @refuse
  vm.func private @refuse(%n: i32) {
    vm.cond_fail %n, "as asked"
    vm.return
  }
}
